// What the decode kernel and the tiled ones are both told: their weights, and what becomes of sums.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/linear/fpx/decode.cuh"
#include "cuda/linear/gating.cuh"
#include "cuda/linear/ops.h"

namespace tq::cuda {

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

  // `dtype` is that of the MMA.
  static Part of(const Weight& weight, const void* bias, int bias_stride, DType dtype);

  constexpr int strips() const { return ceil_div(rows, kTileRows); }

  // Whether the rows of up begin a strip, if they follow those of gate.
  constexpr bool can_halve() const { return rows % (2 * kTileRows) == 0; }

  // Keeps the first half, and gives the second. Unless it `can_halve`, that one's tiles are no use.
  Part halve(DType bias_dtype) {
    rows /= 2;
    Part up = *this;
    up.packed += strips() * strip_bytes;
    if (scales) up.scales += rows;
    if (bias) up.bias = row_at(bias, 1, rows, bias_dtype);
    return up;
  }

  // What one row's sums are to be multiplied by, and what is then added.
  __device__ float2 scale_and_bias(int64_t matrix, int row, DType bias_dtype) const {
    return {scales ? scales[matrix * scale_stride + row] * decoder.correction : decoder.correction,
            bias ? load_float(bias, bias_dtype, matrix * bias_stride + row) : 0};
  }
};

// y = residual(gating(the parts' results)).
struct Results {
  DType dtype;  // of the biases and the residual
  bool is_gated = false;
  Gating gating = {};
  Residual residual = {};  // laid out as y is
  void* y;                 // (slots, y_stride)
  DType y_dtype;
  int y_stride;
  bool by_position = false;  // y's rows are positions, and not slots

  __device__ void store(int64_t index, float first, float up) const {
    const float earlier = residual.data ? load_float(residual.data, dtype, index) : 0;
    const float value = is_gated ? gated(gating, first, up) : first;
    store_float(y, y_dtype, index, fmaf(residual.scale, value, earlier));
  }
};

}  // namespace tq::cuda
