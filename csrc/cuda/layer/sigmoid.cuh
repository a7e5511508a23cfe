// The exponential and the sigmoid, on the special-function unit.
#pragma once

#include "cuda/ptx.cuh"

namespace tq::cuda::layer {

__device__ inline float exponential(float x) {
  constexpr float kLog2E = 1.44269504f;
  return ptx::fast_exp2(x * kLog2E);
}

__device__ inline float sigmoid(float x) { return ptx::fast_reciprocal(1 + exponential(-x)); }

}  // namespace tq::cuda::layer
