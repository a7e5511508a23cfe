// How an expert feed-forward layer joins its gate and up projections.
#pragma once

namespace tq {

struct Gating {
  enum class Kind { silu, gelu, gelu_tanh, relu, clamped_swiglu } kind;
  float alpha = 0;  // these two are for clamped_swiglu
  float limit = 0;
};

}  // namespace tq
