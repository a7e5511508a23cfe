#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/device.h"
#include "cuda/host/driver.h"
#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"

namespace tq::cuda {
namespace {

// Never launched. Its thread limit tells which build of our code the driver chose for a device.
__global__ void __launch_bounds__(kWarpSize* static_cast<int>(ptx::level())) marker() {}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "querying the device");
  return value;
}

Level loaded_level(int index) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, marker);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    const std::string capability =
        std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, index)) + "." +
        std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, index));
    throw std::runtime_error("torchqkern has no kernels for cuda:" + std::to_string(index) +
                             ", of compute capability " + capability +
                             "; from 7.5 up, build it again with that in TORCH_CUDA_ARCH_LIST");
  }
  check_driver(status, "loading the kernels");
  return static_cast<Level>(attributes.maxThreadsPerBlock / kWarpSize);
}

// Memory moves data on both edges of its clock. Some integrated GPUs report no clock at all.
float memory_rate(int index) {
  const float transfers = 2.0f * attribute(cudaDevAttrMemoryClockRate, index) /
                          std::max(attribute(cudaDevAttrClockRate, index), 1);
  return std::max(transfers * attribute(cudaDevAttrGlobalMemoryBusWidth, index) / 8, 64.0f);
}

Device describe(int index) {
  Device device{.index = index,
                .level = loaded_level(index),
                .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, index),
                .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
                .memory_rate = memory_rate(index)};
  if (device.level < Level::sm90) return device;
  allow_all_shared_memory<marker>(device);
  for (int size = 1; size <= kMaxClusterSize; ++size) {
    cudaLaunchAttribute cluster = cluster_attribute(size);
    const cudaLaunchConfig_t config{dim3(size), dim3(kWarpSize), size_t(device.shared_bytes),
                                    nullptr,    &cluster,        1};
    check(cudaOccupancyMaxActiveClusters(&device.clusters[size], marker, &config),
          "counting clusters");
  }
  return device;
}

}  // namespace

const Device& use_device(int index) {
  // Also binds the context, which a new thread lacks and the driver's own calls need.
  check_driver(cudaSetDevice(index), "selecting the device");
  static std::mutex mutex;
  static std::map<int, Device> known;
  const std::lock_guard lock(mutex);
  const auto found = known.find(index);
  return found != known.end() ? found->second : known[index] = describe(index);
}

}  // namespace tq::cuda
