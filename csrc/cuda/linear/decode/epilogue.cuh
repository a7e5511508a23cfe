// The decode kernel's epilogue: from the warps' sums to y.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/linear/decode/share.cuh"
#include "cuda/linear/gating.cuh"

namespace tq::cuda::decode {

// A thread for each row of each strip. It loads before x does, and notes after, so the two overlap.
class RowTerms {
  static_assert(kMostStrips * kTileRows == kThreads);

 public:
  __device__ RowTerms(const Product& p, const Share& share) {
    if (strip() >= share.strips()) return;
    const Strip s = share.strip(strip());
    const int row = s.index * kTileRows + threadIdx.x % kTileRows;
    if (row < p.parts[s.part].rows) part_ = s.part, row_ = row;
  }

  __device__ void load(const Product& p, int64_t matrix) {
    if (part_ < 0) return;
    const Part& part = p.parts[part_];
    if (part.scales) scale_ = part.scales[matrix * part.scale_stride + row_];
    if (part.bias)
      bias_ = static_cast<const uint16_t*>(part.bias)[matrix * part.bias_stride + row_];
    correction_ = part.decoder.correction;
  }

  template <DType T>
  __device__ void note() const {
    notes().scale_and_bias[strip()][threadIdx.x % kTileRows] = {scale_ * correction_,
                                                                to_float<T>(bias_)};
  }

 private:
  __device__ static int strip() { return threadIdx.x / kTileRows; }

  int part_ = -1, row_ = 0;
  float scale_ = 1, correction_ = 1;
  uint16_t bias_ = 0;
};

// A row's product with a token. Its warps' sums are always added in the same order.
__device__ inline float row_result(const Product& p, int strip, int row, int token) {
  const StripNote note = notes().strips[strip];
  float sum = 0;
#pragma unroll 4
  for (int sums = note.first_sums; sums <= note.last_sums; ++sums)
    sum += sums_of(p, sums, token)[row];
  const float2 terms = notes().scale_and_bias[strip][row];
  return fmaf(sum * terms.x, p.x_is_wide ? notes().factors[token] : 1, terms.y);
}

template <DType T>
__device__ void write_results(const Product& p, const Group& group, int units) {
  const int row = thread_index() % kTileRows;
#pragma unroll 1
  for (int item = thread_index() / kTileRows; item < units * group.count; item += kMostStrips) {
    const int unit = item / group.count, token = item % group.count;
    const StripNote note = notes().strips[unit];
    if (row >= note.rows) continue;
    const int64_t index =
        int64_t{p.routes.slot(group.first + token)} * p.y_columns + note.y_column + row;
    const float residual = p.residual.data ? load_float(p.residual.data, T, index) : 0;
    float value = row_result(p, unit, row, token);
    if (p.is_gated) value = gated(p.gating, value, row_result(p, units + unit, row, token));
    store_float(p.y, p.y_dtype, index, fmaf(p.residual.scale, value, residual));
  }
}

}  // namespace tq::cuda::decode
