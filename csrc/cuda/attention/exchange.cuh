// Butterflies among the threads of a block: sums, and the Hadamard rotation.
#pragma once

#include "cuda/elements.cuh"

namespace tq::cuda::attention {

// All threads of the block must make the same calls. Partners within a warp shuffle; the others go
// through two buffers of shared memory in turn, so that one barrier serves each step.
class Exchange {
 public:
  static constexpr int shared_bytes(int threads) { return 2 * threads * sizeof(float4); }

  // `offset` is that of its shared memory.
  __device__ explicit Exchange(int offset = 0) : offset_(offset) {}

  // Over each run of `threads`, a power of two, all of which get the result.
  __device__ float sum(float value, int threads) {
    for (int bit = 1; bit < threads; bit *= 2) value += partners(value, bit);
    return value;
  }

  // Runs of `block` numbers times the orthonormal Hadamard matrix. A thread has one number.
  __device__ float rotated(float value, int block) {
    value /= sqrtf(block);
    for (int bit = 1; bit < block; bit *= 2) value = butterfly(value, partners(value, bit), bit);
    return value;
  }

  // The same, where a thread has four neighbours.
  __device__ float4 rotated(float4 v, int block) {
    if (block == 1) return v;
    const float scale = ptx::fast_reciprocal(sqrtf(block));
    v = {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
    v = {v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w};
    if (block > 2) v = {v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w};
#pragma unroll 1
    for (int bit = 1; 4 * bit < block; bit *= 2) {
      const float4 other = partners(v, bit);
      v = {butterfly(v.x, other.x, bit), butterfly(v.y, other.y, bit), butterfly(v.z, other.z, bit),
           butterfly(v.w, other.w, bit)};
    }
    return v;
  }

  __device__ static float shuffled(float value, int bit) { return ptx::shuffle_xor(value, bit); }
  __device__ static float4 shuffled(float4 v, int bit) {
    return {shuffled(v.x, bit), shuffled(v.y, bit), shuffled(v.z, bit), shuffled(v.w, bit)};
  }

 private:
  __device__ static float butterfly(float own, float other, int bit) {
    return threadIdx.x & bit ? other - own : other + own;
  }

  // The value of the thread whose index differs in this bit.
  template <class T>
  __device__ T partners(T value, int bit) {
    if (bit < kWarpSize) return shuffled(value, bit);
    T* buffer =
        reinterpret_cast<T*>(ptx::shared_memory() + offset_ + turn_ * blockDim.x * sizeof(float4));
    turn_ ^= 1;
    buffer[threadIdx.x] = value;
    ptx::sync_block();
    return buffer[threadIdx.x ^ bit];
  }

  int offset_, turn_ = 0;
};

}  // namespace tq::cuda::attention
