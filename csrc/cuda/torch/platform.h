// All that the bindings need of torch's CUDA side. test/simt replaces this header, and so runs the
// same bindings on CPU tensors.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "common/checks.h"
#include "cuda/device.h"

#define TQ_CUDA_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(torchqkern, CUDA, m)

namespace tq::cuda {

inline int64_t scratch_budget() { return int64_t{1} << 29; }

// Contiguous, and on the device of `like`.
inline Tensor allocate(const Tensor& like, const Shape& shape, ScalarType type) {
  return torch::stable::new_empty(like, shape, type);
}

// Looked up at run time, so that this library also builds against a CPU wheel of torch.
inline void* current_stream(int device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    TQ_CHECK(symbol,
             "the CUDA kernels need a CUDA build of torch, and libtorch_cuda.so is missing");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device_index, &stream));
  return stream;
}

// Makes a tensor's device current for a scope.
struct OnDeviceOf {
  explicit OnDeviceOf(const Tensor& t)
      : guard(t.get_device_index()),
        queue{use_device(t.get_device_index()), current_stream(t.get_device_index())} {}

  torch::stable::accelerator::DeviceGuard guard;
  Queue queue;
};

}  // namespace tq::cuda
