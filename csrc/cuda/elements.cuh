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

// ---- For types that are known only when a kernel runs

__device__ inline float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::f32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::f16 ? to_float<DType::f16>(bits) : to_float<DType::bf16>(bits);
}

__device__ inline uint32_t round_pair(DType dtype, float low, float high) {
  return dtype == DType::f16 ? ptx::round_pair<DType::f16>(low, high)
                             : ptx::round_pair<DType::bf16>(low, high);
}

__device__ inline void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::f32) static_cast<float*>(data)[index] = value;
  if (dtype != DType::f32) static_cast<uint16_t*>(data)[index] = round_pair(dtype, value, 0);
}

// Those of an even column and the next that a contiguous, aligned matrix has.
__device__ inline void store_two(void* matrix, DType dtype, int64_t row, int column, int columns,
                                 float2 values) {
  if (column >= columns) return;
  const int64_t index = row * columns + column;
  if (columns % 2) {
    store_float(matrix, dtype, index, values.x);
    if (column + 1 < columns) store_float(matrix, dtype, index + 1, values.y);
  } else if (dtype == DType::f32) {
    static_cast<float2*>(matrix)[index / 2] = values;
  } else {
    static_cast<uint32_t*>(matrix)[index / 2] = round_pair(dtype, values.x, values.y);
  }
}

// A row of a contiguous matrix. Void is void or const void.
template <class Void>
Void* row_at(Void* matrix, int64_t row, int64_t columns, DType dtype) {
  return static_cast<char*>(const_cast<void*>(matrix)) + row * columns * size_of(dtype);
}

// ---- Over each run of `Lanes` lanes of a warp, all of which get the result

template <int Lanes>
__device__ float lane_maximum(float value) {
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) value = fmaxf(value, ptx::shuffle_xor(value, bit));
  return value;
}

template <int Lanes>
__device__ float lane_sum(float value) {
#pragma unroll
  for (int bit = 1; bit < Lanes; bit *= 2) value += ptx::shuffle_xor(value, bit);
  return value;
}

}  // namespace tq::cuda
