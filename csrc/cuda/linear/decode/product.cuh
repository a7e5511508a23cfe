// The arguments of the decode kernel, which multiplies a few tokens by up to three weights, with a
// norm before, and a gating and a residual after. kernel.cuh says how it works.
#pragma once

#include "common/gating.h"
#include "cuda/linear/fpx/decode.cuh"
#include "cuda/linear/ops.h"
#include "cuda/linear/routes.cuh"
#include "cuda/linear/tilings.h"

namespace tq::cuda::decode {

inline constexpr int kMaxTokens = kTileTokens;
inline constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;
inline constexpr int kResident = 2;  // one block of this kernel, and one of the next, which waits
inline constexpr int kMostStrips = 32;  // of a block
// A warp takes a step of so many tiles at a time.
inline constexpr int kStepTiles = kTilesInHeader, kStepColumns = kStepTiles * kTileColumns;
inline constexpr int kStepXBytes = 2 * kStepColumns;

// Rows of each matrix of a weight: all, or the half that is gate or up.
struct Part {
  const uint8_t* packed;
  const float* scales;  // or null
  const void* bias;     // or null
  int64_t strip_bytes;
  int64_t matrix_bytes;
  int scale_stride, bias_stride;  // from one matrix to the next
  int rows;
  FormatId format;
  TileBytes bytes;
  fpx::Decoder decoder;

  constexpr int strips() const { return ceil_div(rows, kTileRows); }
};

// How the work is cut up. A unit is a strip of y: one of a weight, or one each of gate and up.
struct Plan {
  int units;
  int blocks;       // for each group of tokens, which deal out its units
  int most_strips;  // of a block
  // x is staged a panel of columns at a time. There is one, unless that would not fit.
  int panels, panel_steps;
};

struct Product {
  Part parts[kMaxProjections];  // side by side in y, or gate and up
  int part_count;
  Routes routes;
  int tokens;  // the most in a group

  const void* x;   // (slots / sharing, columns); it and its rows are aligned to 16 bytes
  bool x_is_wide;  // FP32 on its way to FP16, whose range it may exceed
  int columns;
  int sharing = 1;
  InputNorm norm;  // its weight is aligned too

  bool is_gated;
  Gating gating;
  Residual residual;
  void* y;  // (slots, y_columns)
  DType y_dtype;
  int y_columns;

  Plan plan;

  // Makes gate and up of the halves of the one part.
  void halve(DType dtype);

  constexpr int column_tiles() const { return ceil_div(columns, kTileColumns); }
  constexpr int steps() const { return ceil_div(columns, kStepColumns); }
};

// Whether the kernel can read such rows of `dtype`, with this weight of a norm or null.
bool can_read(const void* x, int columns, DType dtype, const void* norm_weight = nullptr);

// Whether the rows of up begin a strip, if they follow those of gate.
constexpr bool can_halve(const WeightShape& shape) { return shape.rows % (2 * kTileRows) == 0; }

// `bias_stride` goes from one expert's bias to the next.
Part part_of(const Weight& weight, const void* bias, int bias_stride, DType dtype);

// Plans the product and queues it. `dtype` is that of the MMA, the biases and the residual.
void multiply(const Queue& queue, Product product, DType dtype);

template <DType T>
void launch_kernel(const Queue& queue, const Product& product);

}  // namespace tq::cuda::decode
