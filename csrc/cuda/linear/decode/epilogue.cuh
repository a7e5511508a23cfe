// The decode kernel's epilogue: from the warps' sums to y.
#pragma once

#include "cuda/linear/decode/share.cuh"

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

  __device__ void load(const Product& p, int matrix) {
    if (part_ >= 0) terms_ = p.parts[part_].scale_and_bias(matrix, row_, p.results.dtype);
  }
  __device__ void note() const {
    notes().scale_and_bias[strip()][threadIdx.x % kTileRows] = terms_;
  }

 private:
  __device__ static int strip() { return threadIdx.x / kTileRows; }

  int part_ = -1, row_ = 0;
  float2 terms_ = {};
};

// A row's product with a token. Its warps' sums are always added in the same order.
__device__ inline float row_result(const Product& p, int strip, int row, int token) {
  const StripNote note = notes().strips[strip];
  float sum = 0;
#pragma unroll 4
  for (int sums = note.first_sums; sums <= note.last_sums; ++sums)
    sum += sums_of(p, sums, token)[row];
  const float2 terms = notes().scale_and_bias[strip][row];
  return fmaf(sum * terms.x, p.x_is_wide() ? notes().factors[token] : 1, terms.y);
}

__device__ inline void write_results(const Product& p, const Group& group, int units) {
  const int row = thread_index() % kTileRows;
#pragma unroll 1
  for (int item = thread_index() / kTileRows; item < units * group.count; item += kMostStrips) {
    const int unit = item / group.count, token = item % group.count;
    const StripNote note = notes().strips[unit];
    if (row >= note.rows) continue;
    const int64_t slot = p.routes.slot(group.first + token);
    p.results.store(slot * p.results.y_stride + note.y_column + row,
                    row_result(p, unit, row, token),
                    p.results.is_gated ? row_result(p, units + unit, row, token) : 0);
  }
}

}  // namespace tq::cuda::decode
