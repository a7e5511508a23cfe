// Wide reads and writes of memory.
#pragma once

#include "cuda/elements.cuh"

namespace tq::cuda {

// Whether rows of so many bytes from each of these addresses are whole, aligned chunks.
template <class... Void>
bool are_chunks(int64_t row_bytes, Void*... starts) {
  return (row_bytes | ... | reinterpret_cast<intptr_t>(starts)) % kChunkBytes == 0;
}

// The two ways to read a weight's tile: from anywhere, and from global memory for the last time.
struct Read {
  template <class T>
  __device__ static T at(const uint8_t* address) {
    return *reinterpret_cast<const T*>(address);
  }
};

struct ReadOnce {
  template <class T>
  __device__ static T at(const uint8_t* address) {
    return ptx::load_once(reinterpret_cast<const T*>(address));
  }
};

struct Eight {
  float at[8];
};

// The values of type T from `index` on, which must begin a chunk.
template <DType T>
__device__ Eight load_eight(const void* data, int64_t index) {
  const Element<T>* first = static_cast<const Element<T>*>(data) + index;
  if constexpr (T == DType::f32) {
    const float4 a = reinterpret_cast<const float4*>(first)[0];
    const float4 b = reinterpret_cast<const float4*>(first)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  } else {
    const uint4 chunk = *reinterpret_cast<const uint4*>(first);
    const uint32_t pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    Eight values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = to_float<T>(pairs[i / 2] >> 16 * (i % 2));
    return values;
  }
}

__device__ inline Eight load_eight(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::f32) return load_eight<DType::f32>(data, index);
  return dtype == DType::f16 ? load_eight<DType::f16>(data, index)
                             : load_eight<DType::bf16>(data, index);
}

template <DType T>
__device__ void store_eight(void* data, int64_t index, const Eight& values) {
  Element<T>* first = static_cast<Element<T>*>(data) + index;
  const float (&v)[8] = values.at;
  if constexpr (T == DType::f32) {
    reinterpret_cast<float4*>(first)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(first)[1] = {v[4], v[5], v[6], v[7]};
  } else {
    const auto pair = [&](int i) { return ptx::round_pair<T>(v[i], v[i + 1]); };
    *reinterpret_cast<uint4*>(first) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

}  // namespace tq::cuda
