// Launching a kernel. Every kernel takes one struct, and only dynamic shared memory.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/device.h"
#include "cuda/ptx.cuh"

namespace tq::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA error while ") + doing + ": " +
                           cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
  // The kernel may start while the one before it in the stream still runs. It must then call
  // follow_earlier_kernels() before it reads or writes global memory.
  bool starts_early = false;
};

// One thread for each of `count` items; see thread_item().
inline Grid grid_for_items(int64_t count) {
  constexpr int kThreads = 256;
  return {(count + kThreads - 1) / kThreads, kThreads};
}

inline Grid early_grid_for_items(int64_t count) {
  Grid grid = grid_for_items(count);
  grid.starts_early = true;
  return grid;
}

__device__ inline void follow_earlier_kernels() {
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
}

__device__ inline int64_t thread_item() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

inline cudaLaunchAttribute cluster_attribute(unsigned size) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {size, 1, 1};
  return attribute;
}

// A kernel gets more than 48 KB only by asking, once on each device.
template <auto Kernel>
void allow_all_shared_memory(const Device& device) {
  static std::atomic<uint64_t> allowed;
  const uint64_t bit = device.index < 64 ? uint64_t{1} << device.index : 0;
  if (allowed.load() & bit) return;
  check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes),
        "reserving shared memory");
  allowed |= bit;
}

template <auto Kernel, class Arguments>
void launch(const Queue& queue, const Grid& grid, const Arguments& arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::runtime_error("the tensors are too large for one launch");
  if (grid.shared_bytes > 48 << 10) allow_all_shared_memory<Kernel>(queue.device);

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster_size > 1) attributes[count++] = cluster_attribute(grid.cluster_size);
  if (grid.starts_early && queue.device.level >= Level::sm90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{dim3(grid.blocks),
                                  dim3(grid.threads),
                                  size_t(grid.shared_bytes),
                                  static_cast<cudaStream_t>(queue.stream),
                                  attributes,
                                  count};
  check(cudaLaunchKernelEx(&config, Kernel, arguments), "launching a kernel");
}

// Calls `f` with `index`, which is below Count, as a compile-time constant.
template <int Count, class F>
void with_index(int index, F f) {
  if constexpr (Count > 0) {
    if (index == Count - 1) return f(std::integral_constant<int, Count - 1>());
    with_index<Count - 1>(index, f);
  }
}

}  // namespace tq::cuda
