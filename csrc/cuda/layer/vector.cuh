// A few neighbouring numbers of any float type, moved by one or two instructions.
//
// They stay as they were in memory until they are used, so a thread can start all of its loads
// before it waits for the first.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/elements.cuh"

namespace tq::cuda::layer {

// Whether a Vector<Count> may be taken whole at each multiple of Count numbers from `data`, in rows
// that have these sizes and strides.
template <int Count, class... Sizes>
bool is_aligned(const void* data, DType dtype, Sizes... sizes) {
  const int bytes = std::min(Count * size_of(dtype), kChunkBytes);
  return reinterpret_cast<uintptr_t>(data) % bytes == 0 && ((sizes % Count == 0) && ...);
}

// Its methods go number by number unless IsAligned.
template <int Count>
class Vector {
  static_assert(Count == 4 || Count == 8);

 public:
  using Floats = std::array<float, Count>;

  // Number i is that in column place(i) of the row that begins at data[start]. It is zero if that
  // is negative, or `data` null. If IsAligned, the first place stands for all.
  template <bool IsAligned, class Place>
  __device__ static Vector gather(const void* data, DType dtype, int64_t start, Place place) {
    Vector v;
    if constexpr (IsAligned) {
      if (!data || place(0) < 0) return v;
      const char* source = static_cast<const char*>(data) + (start + place(0)) * size_of(dtype);
      if (Count == 4 && dtype != DType::f32) {
        const uint2 two = *reinterpret_cast<const uint2*>(source);
        v.words_[0] = two.x, v.words_[1] = two.y;
      } else {
        v.set_four(0, reinterpret_cast<const uint4*>(source)[0]);
        if (Count == 8 && dtype == DType::f32)
          v.set_four(Count - 4, reinterpret_cast<const uint4*>(source)[1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (!data || place(i) < 0) continue;
        const int64_t at = start + place(i);
        if (dtype == DType::f32) {
          v.words_[i] = static_cast<const uint32_t*>(data)[at];
        } else {
          v.words_[i / 2] |= uint32_t{static_cast<const uint16_t*>(data)[at]} << i % 2 * 16;
        }
      }
    }
    return v;
  }

  // From `column` on, in a row of `size` numbers.
  template <bool IsAligned>
  __device__ static Vector load(const void* data, DType dtype, int64_t start, int column,
                                int size) {
    return gather<IsAligned>(data, dtype, start,
                             [&](int i) { return column + i < size ? column + i : -1; });
  }

  __device__ static Vector rounded(const Floats& numbers, DType dtype) {
    Vector v;
    if (dtype == DType::f32) {
#pragma unroll
      for (int i = 0; i < Count; ++i) v.words_[i] = __float_as_uint(numbers[i]);
    } else {
#pragma unroll
      for (int i = 0; i < Count; i += 2)
        v.words_[i / 2] = round_pair(dtype, numbers[i], numbers[i + 1]);
    }
    return v;
  }

  __device__ Floats floats(DType dtype) const {
    if (dtype == DType::f16) return floats<DType::f16>();
    return dtype == DType::bf16 ? floats<DType::bf16>() : floats<DType::f32>();
  }

  template <bool IsAligned>
  __device__ void store(void* data, DType dtype, int64_t start, int column, int size) const {
    if (column >= size) return;
    char* target = static_cast<char*>(data) + (start + column) * size_of(dtype);
    if constexpr (!IsAligned) {
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        if (column + i >= size) break;
        if (dtype == DType::f32) reinterpret_cast<uint32_t*>(target)[i] = words_[i];
        if (dtype != DType::f32) reinterpret_cast<uint16_t*>(target)[i] = half(i);
      }
    } else if (Count == 4 && dtype != DType::f32) {
      *reinterpret_cast<uint2*>(target) = {words_[0], words_[1]};
    } else {
      reinterpret_cast<uint4*>(target)[0] = four(0);
      if (Count == 8 && dtype == DType::f32) reinterpret_cast<uint4*>(target)[1] = four(Count - 4);
    }
  }

 private:
  __device__ uint16_t half(int i) const { return words_[i / 2] >> i % 2 * 16; }
  __device__ uint4 four(int i) const {
    return {words_[i], words_[i + 1], words_[i + 2], words_[i + 3]};
  }
  __device__ void set_four(int i, uint4 four) {
    words_[i] = four.x, words_[i + 1] = four.y, words_[i + 2] = four.z, words_[i + 3] = four.w;
  }

  template <DType T>
  __device__ Floats floats() const {
    Floats numbers;
#pragma unroll
    for (int i = 0; i < Count; ++i)
      numbers[i] = T == DType::f32 ? __uint_as_float(words_[i]) : to_float<T>(half(i));
    return numbers;
  }

  uint32_t words_[Count] = {};
};

template <size_t Count>
__device__ float dot(const std::array<float, Count>& a, const std::array<float, Count>& b) {
  float sum = 0;
#pragma unroll
  for (size_t i = 0; i < Count; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// Weights were last read a whole token ago. One thread fetches their start while the kernel ahead
// still runs.
__device__ inline void prefetch(const void* data, DType dtype, int64_t count) {
  constexpr int64_t kMostBytes = 64 << 10;
  const int bytes = min(count * size_of(dtype), kMostBytes) / kChunkBytes * kChunkBytes;
  if (threadIdx.x == 0 && data && bytes && reinterpret_cast<uintptr_t>(data) % kChunkBytes == 0)
    ptx::prefetch_to_l2(data, bytes);
}

}  // namespace tq::cuda::layer
