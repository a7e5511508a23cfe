// Activations in memory: their conversions, and their layout in shared memory.
#pragma once

#include <type_traits>

#include "cuda/ptx.cuh"

namespace tq::cuda {

template <DType T>
using Element = std::conditional_t<T == DType::f32, float, uint16_t>;

template <DType T>
__device__ float to_float(Element<T> element) {
  if constexpr (T == DType::f16) return ptx::f16_to_float(element);
  if constexpr (T == DType::bf16) return __uint_as_float(uint32_t(element) << 16);
  if constexpr (T == DType::f32) return element;
}

template <DType T>
__device__ Element<T> from_float(float value) {
  if constexpr (T == DType::f32) {
    return value;
  } else {
    return static_cast<uint16_t>(ptx::round_pair<T>(value, 0));
  }
}

inline constexpr int kChunkBytes = 16;  // what cp.async and a row of ldmatrix move
inline constexpr int kSwizzledRowBytes = 128;

// Where a chunk lies in a tile of 128-byte rows. The same chunk of eight rows, which ldmatrix
// and wgmma read at once, covers all banks. This is also the copy engine's 128-byte swizzle.
__device__ inline int swizzled_offset(int row, int chunk) {
  return row * kSwizzledRowBytes + (chunk ^ (row & 7)) * kChunkBytes;
}

// Calls `f` with the type as a compile-time constant.
template <class F>
void with_dtype(DType dtype, F f) {
  if (dtype == DType::f32) f(std::integral_constant<DType, DType::f32>());
  if (dtype == DType::bf16) f(std::integral_constant<DType, DType::bf16>());
  if (dtype == DType::f16) f(std::integral_constant<DType, DType::f16>());
}

}  // namespace tq::cuda
