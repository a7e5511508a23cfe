// Explains the errors of a driver that is older than our CUDA runtime. That is linked statically,
// so it may be newer than torch's, which then works where ours does not.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "cuda/launch.cuh"

namespace tq::cuda {

inline std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// As `check`, for the calls that are the first to need the driver, or its compiler.
inline void check_driver(cudaError_t status, const char* doing) {
  const bool is_too_old = status == cudaErrorInsufficientDriver ||
                          status == cudaErrorCallRequiresNewerDriver ||
                          status == cudaErrorUnsupportedPtxVersion;
  if (!is_too_old) return check(status, doing);
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) throw std::runtime_error("torchqkern finds no NVIDIA driver");
  constexpr int kOldestToolkit = 12010;  // as in tools/cuda_toolkit.py
  const std::string rebuild = ", or build torchqkern again with the nvcc of CUDA ";
  throw std::runtime_error("torchqkern was built with CUDA " + version_text(CUDART_VERSION) +
                           ", and the NVIDIA driver supports up to " + version_text(driver) +
                           ": update the driver" +
                           (driver >= kOldestToolkit ? rebuild + version_text(driver) : ""));
}

}  // namespace tq::cuda
