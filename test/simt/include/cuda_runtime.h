// The parts of the CUDA language and runtime that the kernels and their launchers use.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "cuda.h"
#include "machine.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define CUDART_VERSION 13000

using simt::blockDim, simt::blockIdx, simt::threadIdx;
using std::max, std::min;

// clang-format off
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct dim3 { unsigned x; };
// clang-format on

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

// A fiber is never interrupted.
inline int atomicAdd(int* word, int value) { return std::exchange(*word, *word + value); }
inline uint32_t atomicOr(uint32_t* word, uint32_t bits) {
  return std::exchange(*word, *word | bits);
}

using cudaStream_t = void*;
enum cudaError_t : int { cudaSuccess, cudaErrorInvalidValue };
enum { cudaEnableDefault, cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaLaunchAttributeClusterDimension, cudaLaunchAttributeProgrammaticStreamSerialization };

struct cudaLaunchAttribute {
  int id;
  struct {
    struct {
      unsigned x, y, z;
    } clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

inline cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t) {
  simt::note_launch("memset");
  std::memset(data, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, int, int) {
  *function = reinterpret_cast<void*>(cuTensorMapEncodeTiled);
  return cudaSuccess;
}

namespace simt {
// By kernel and device index.
inline std::map<std::pair<const void*, int>, int> shared_allowances;
inline std::vector<std::function<void()>>* held_work;  // while set, launches wait here
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> body);
}  // namespace simt

template <class Arguments>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Arguments), int, int bytes) {
  simt::shared_allowances[{reinterpret_cast<void*>(kernel), simt::settings.device.index}] = bytes;
  return bytes <= simt::settings.device.shared_bytes ? cudaSuccess : cudaErrorInvalidValue;
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  if (simt::held_work) {
    std::vector<cudaLaunchAttribute> attributes(config->attrs, config->attrs + config->numAttrs);
    simt::held_work->push_back([=, copy = *config]() mutable {
      copy.attrs = attributes.data();
      cudaLaunchKernelEx(&copy, kernel, arguments);
    });
    return cudaSuccess;
  }
  return simt::launch(*config, reinterpret_cast<void*>(kernel), [&] { kernel(arguments); });
}
