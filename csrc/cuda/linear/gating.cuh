// Joins a gate and its up projection.
#pragma once

#include "common/gating.h"
#include "cuda/ptx.cuh"

namespace tq::cuda {

// Comparisons, and not fminf, so that a NaN is passed on.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ inline float at_least(float value, float limit) { return value < limit ? limit : value; }

// Three of the activations are gate * sigmoid(slope * gate). Every kernel holds four copies of
// this.
__device__ inline float gated(const Gating& gating, float gate, float up) {
  constexpr float kLog2E = 1.44269504f;
  using enum Gating::Kind;
  if (gating.kind == gelu) return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up;
  float slope = gating.kind == gelu_tanh ? 1.59576912f * (1 + 0.044715f * gate * gate) : 1;
  if (gating.kind == clamped_swiglu) {
    gate = at_most(gate, gating.limit), slope = gating.alpha;
    up = at_most(at_least(up, -gating.limit), gating.limit) + 1;
  }
  const float sigmoid = ptx::fast_reciprocal(1 + ptx::fast_exp2(-kLog2E * slope * gate));
  return (gating.kind == relu ? at_least(gate, 0) : gate * sigmoid) * up;
}

}  // namespace tq::cuda
