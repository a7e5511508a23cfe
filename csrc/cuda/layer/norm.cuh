// The RMS norm of some numbers of a row, and a row that is spread over a whole block.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/layer/ops.h"
#include "cuda/layer/vector.cuh"

namespace tq::cuda::layer {

// 1 / rms, from the sum of a row's squares.
__device__ inline float norm_factor(const Norm& norm, float squares, int size) {
  return ptx::fast_reciprocal(sqrtf(squares * ptx::fast_reciprocal(size) + norm.eps));
}

template <size_t Count>
__device__ std::array<float, Count> normed(std::array<float, Count> x, float factor,
                                           const Norm& norm,
                                           const std::array<float, Count>& weight) {
#pragma unroll
  for (size_t i = 0; i < Count; ++i) x[i] = x[i] * factor * (norm.offset + weight[i]);
  return x;
}

inline constexpr int kPieceColumns = 8;
using Eight = Vector<kPieceColumns>;

// A thread for each piece of a row, up to `most`, in whole warps.
inline int threads_for_row(int size, int most) {
  return std::clamp(round_up(ceil_div(size, kPieceColumns), kWarpSize), kWarpSize, most);
}

// A thread's pieces of a row, which load(column) fetches. The first stays in registers, and as a
// rule there is no other; a wider row is read again in each pass.
template <class Load>
class Pieces {
 public:
  __device__ Pieces(int size, Load load) : size_(size), load_(load), first_(load(first_column())) {}

  // f(piece, column). The first piece may lie past the row's end, and then holds zeros.
  template <class F>
  __device__ void for_each(F f) const {
    f(first_, first_column());
    const int step = blockDim.x * kPieceColumns;
#pragma unroll 1
    for (int column = first_column() + step; column < size_; column += step)
      f(load_(column), column);
  }

 private:
  __device__ static int first_column() { return threadIdx.x * kPieceColumns; }

  int size_;
  Load load_;
  std::invoke_result_t<Load, int> first_;
};

// Of shared memory, for one sum of a block.
inline constexpr int kSumBytes = kWarpSize * sizeof(float);

// Over all threads of the block, each of which gets the results. They take the sums' places in
// shared memory from `first_sum` on, which a kernel must not use twice.
template <size_t Count>
__device__ std::array<float, Count> block_sums(std::array<float, Count> values, int first_sum) {
  const unsigned lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  float* of_warps = reinterpret_cast<float*>(ptx::shared_memory() + first_sum * kSumBytes);
#pragma unroll
  for (float& value : values) value = lane_sum<kWarpSize>(value);
#pragma unroll
  for (size_t i = 0; i < Count; ++i) {
    if (lane == 0) of_warps[i * kWarpSize + warp] = values[i];
  }
  ptx::sync_block();
#pragma unroll
  for (size_t i = 0; i < Count; ++i)
    values[i] =
        lane_sum<kWarpSize>(lane < blockDim.x / kWarpSize ? of_warps[i * kWarpSize + lane] : 0);
  return values;
}

__device__ inline float block_sum(float value, int place) {
  return block_sums<1>({value}, place)[0];
}

}  // namespace tq::cuda::layer
