// Stands in for csrc/cuda/torch/platform.h: the ops are torch.ops.simt.*, and take CPU tensors.
#pragma once

#include <torch/csrc/stable/library.h>

#include "common/checks.h"
#include "machine.h"

#define TQ_CUDA_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(simt, CPU, m)

namespace tq::cuda {

inline int64_t scratch_budget() { return simt::settings.scratch_budget; }

inline Tensor allocate(const Tensor& like, const Shape& shape, ScalarType type) {
  const Tensor plain = torch::stable::new_empty(like, shape, type);
  if (plain.numel() == 0) return plain;
  void* memory = simt::allocate(plain.numel() * plain.element_size());
  return torch::stable::from_blob(memory, shape, plain.strides(), like.device(), type);
}

struct OnDeviceOf {
  explicit OnDeviceOf(const Tensor&) {}

  Queue queue{simt::settings.device, nullptr};
};

}  // namespace tq::cuda
