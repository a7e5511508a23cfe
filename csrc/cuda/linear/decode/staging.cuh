// The decode kernel's prologue: puts x in shared memory as the MMA's 16-bit type, padded with zeros
// to whole steps. On the way it is normed or, if wide, scaled by a power of two into FP16's range.
// The block's threads form a team for each token.
#pragma once

#include "cuda/chunks.cuh"
#include "cuda/linear/decode/shared.cuh"
#include "cuda/scaling.cuh"

namespace tq::cuda::decode {

template <DType T>
class Staging {
 public:
  __device__ Staging(const Product& p, const Group& group, int warp)
      : p_(p), team_warps_(kWarps >> ((group.count > 1) + (group.count > 2) + (group.count > 4))) {
    token_ = warp / team_warps_;
    member_ = thread_index() - token_ * team_threads();
    row_ = token_ < group.count
               ? int64_t{p.routes.slot(group.first + token_) / p.x.sharing} * p.x.columns
               : -1;
  }

  // What the token's row is to be multiplied by.
  __device__ float measure() const {
    if (!is_wide() && !p_.norm.weight) return 1;
    float* statistics = notes().statistics;
    const float mine = is_wide() ? largest_magnitude() : sum_of_squares();
    if (lane_index() == 0) statistics[threadIdx.x / kWarpSize] = mine;
    ptx::sync_block();
    const float theirs =
        lane_index() < team_warps_ ? statistics[token_ * team_warps_ + lane_index()] : 0;
    if (!is_wide()) return 1 / sqrtf(lane_sum<kWarpSize>(theirs) / p_.x.columns + p_.norm.eps);
    const Fp16Scaling scaling = Fp16Scaling::of(lane_maximum<kWarpSize>(theirs));
    if (member_ == 0) notes().factors[token_] = scaling.inverse();
    return scaling.scale();
  }

  __device__ void stage(int panel, float scale) const {
    if (row_ < 0) return;
    if (is_wide()) {
      convert(panel, [&](int column) {
        Eight values = load_eight<DType::f32>(p_.x.data, row_ + column);
        for (float& value : values.at) value *= scale;
        return values;
      });
    } else if (p_.norm.weight) {
      convert(panel, [&](int column) {
        Eight values = load_eight<T>(p_.x.data, row_ + column);
        const Eight weights = load_eight<T>(p_.norm.weight, column);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values.at[i] = values.at[i] * scale * (p_.norm.offset + weights.at[i]);
        return values;
      });
    } else {
      copy(panel);
    }
  }

 private:
  __device__ bool is_wide() const { return T == DType::f16 && p_.x_is_wide(); }
  __device__ int team_threads() const { return team_warps_ * kWarpSize; }
  __device__ int panel_columns() const { return p_.plan.panel_steps * kStepColumns; }
  __device__ uint8_t* staged(int column) const { return staged_x(p_, token_) + 2 * column; }

  // Folds f(total, value) over this thread's values of the row.
  template <DType Source, class F>
  __device__ float fold(F f) const {
    float total = 0;
#pragma unroll 4
    for (int column = 8 * member_; column < (row_ < 0 ? 0 : p_.x.columns);
         column += 8 * team_threads()) {
      const Eight values = load_eight<Source>(p_.x.data, row_ + column);
      for (const float value : values.at) total = f(total, value);
    }
    return total;
  }
  __device__ float largest_magnitude() const {
    return lane_maximum<kWarpSize>(
        fold<DType::f32>([](float largest, float value) { return fmaxf(largest, fabsf(value)); }));
  }
  __device__ float sum_of_squares() const {
    return lane_sum<kWarpSize>(
        fold<T>([](float total, float value) { return fmaf(value, value, total); }));
  }

  template <class F>
  __device__ void convert(int panel, F values_at) const {
    const int first = panel * panel_columns(), present = min(panel_columns(), p_.x.columns - first);
    int column = 8 * member_;
#pragma unroll 2
    for (; column < present; column += 8 * team_threads())
      store_eight<T>(staged(column), 0, values_at(first + column));
#pragma unroll 1
    for (; column < panel_columns(); column += 8 * team_threads())
      *reinterpret_cast<uint4*>(staged(column)) = {};
  }

  __device__ void copy(int panel) const {
    const int first = panel * panel_columns();
    const uint16_t* row = static_cast<const uint16_t*>(p_.x.data) + row_;
#pragma unroll 1
    for (int column = 8 * member_; column < panel_columns(); column += 8 * team_threads()) {
      const bool present = first + column < p_.x.columns;
      ptx::copy_async(staged(column), row + (present ? first + column : 0), present);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  const Product& p_;
  int team_warps_, token_, member_;
  int64_t row_;  // the index in x of the token's first value; negative for a team with no token
};

// A lane's address for ldmatrix, with a token for each column of the MMA. Columns past the last
// token repeat it.
__device__ inline const uint8_t* token_columns(const Product& p, int tokens, unsigned lane) {
  return staged_x(p, min(int(lane % 8), tokens - 1)) + lane / 8 * kChunkBytes;
}

}  // namespace tq::cuda::decode
