// The arguments of the decode kernel, which multiplies a few tokens by up to three weights, with a
// norm before, and a gating and a residual after. kernel.cuh says how it works.
#pragma once

#include "cuda/linear/operand.cuh"
#include "cuda/linear/tilings.h"

namespace tq::cuda::decode {

inline constexpr int kMaxTokens = kTileTokens;
inline constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;
// On a multiprocessor: one block of this kernel and, where it may start early, one of the next.
constexpr int resident_at(Level level) { return level >= Level::sm90 ? 2 : 1; }
inline constexpr int kMostStrips = 32;  // of a block
// A warp takes a step of so many tiles at a time.
inline constexpr int kStepTiles = kTilesInHeader, kStepColumns = kStepTiles * kTileColumns;
inline constexpr int kStepXBytes = 2 * kStepColumns;

// How the work is cut up. A unit is a strip of y: one of a weight, or one each of gate and up.
struct Plan {
  int units;
  int blocks;       // for each group of tokens, which deal out its units
  int most_strips;  // of a block
  // x is staged a panel of columns at a time. There is one, unless that would not fit.
  int panels, panel_steps;
};

struct Product {
  Part parts[kMaxProjections];  // side by side in y; or gate and up; or both as the halves of one
  int part_count;
  Routes routes;
  int tokens;  // the most in a group
  Rows x;
  InputNorm norm;
  Results results;  // by slot
  Plan plan;

  // FP32 on its way to FP16, whose range it may exceed.
  constexpr bool x_is_wide() const { return x.dtype == DType::f32; }
  constexpr int column_tiles() const { return ceil_div(x.columns, kTileColumns); }
  constexpr int steps() const { return ceil_div(x.columns, kStepColumns); }
};

// Whether the kernel takes it, with x as an operand of this kind. It needs aligned rows.
bool can_multiply(const Product& product, const OperandKind& kind);

// Plans the product and queues it.
void multiply(const Queue& queue, Product product);

template <DType T>
void launch_kernel(const Queue& queue, const Product& product);

}  // namespace tq::cuda::decode
