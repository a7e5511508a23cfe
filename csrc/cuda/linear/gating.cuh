// Joins a gate and its up projection.
#pragma once

#include <cuda_runtime.h>

#include "common/gating.h"

namespace tq::cuda {

// Comparisons, and not fminf, so that a NaN is passed on.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ inline float at_least(float value, float limit) { return value < limit ? limit : value; }
__device__ inline float times_sigmoid(float value, float x) { return value / (1 + expf(-x)); }

__device__ inline float gated(const Gating& gating, float gate, float up) {
  switch (gating.kind) {
    case Gating::Kind::silu:
      return times_sigmoid(gate, gate) * up;
    case Gating::Kind::gelu:
      return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up;
    case Gating::Kind::gelu_tanh:
      return 0.5f * gate * (1 + tanhf(0.79788456f * gate * (1 + 0.044715f * gate * gate))) * up;
    case Gating::Kind::relu:
      return at_least(gate, 0) * up;
    default:
      gate = at_most(gate, gating.limit);
      return times_sigmoid(gate, gating.alpha * gate) *
             (at_most(at_least(up, -gating.limit), gating.limit) + 1);
  }
}

}  // namespace tq::cuda
