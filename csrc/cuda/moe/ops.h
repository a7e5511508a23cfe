// Products with a stack of experts' weights. They are routed on the device, and none waits.
#pragma once

#include <optional>

#include "cuda/linear/ops.h"

namespace tq::cuda {

// The counts of so many fit the shared memory of every GPU.
inline constexpr int kMaxExperts = 8192;

struct ExpertChoices {
  Indices ids;  // (tokens * top_k,); an id outside the stack, other than -1, is an assertion
  int64_t tokens;
  int top_k;
};

struct MoeMatmul {
  ExpertChoices choices;
  Weight weight;
  const void* x;  // (tokens, columns), or (tokens, top_k, columns) if `x_per_choice`
  bool x_per_choice;
  void* y;      // (tokens, top_k, rows); zero where there is no expert
  DType dtype;  // of x and y
  bool int8;    // as for FusedLinear
  // y = x weight, so x has `rows` values and y `columns`. It rounds as `int8` allows, and may have
  // no ids, for one matrix.
  bool is_backward = false;
};

void moe_matmul(const Queue& queue, Scratch& scratch, const MoeMatmul& op);

struct RouterWeights {
  const void* data;            // (tokens, top_k)
  std::optional<DType> dtype;  // none for float64
};

// What a shared expert gave, which joins the sum.
struct SharedOutput {
  const void* data = nullptr;      // (tokens, hidden), or null
  const float* weights = nullptr;  // (tokens,), or null for ones
};

// y = residual(shared + the sum over choices of router_weight * down(gating(gate(x), up(x)))).
struct MoeFfn {
  ExpertChoices choices;
  RouterWeights router_weights;
  Weight gate;               // followed by up's rows, if there is no `up`
  std::optional<Weight> up;  //
  Weight down;               // (hidden, intermediate)
  const void* gate_up_bias;  // (experts, 2 * intermediate) or null
  const void* down_bias;     // (experts, hidden) or null
  Gating gating;
  const void* x;  // (tokens, hidden)
  void* y;        // (tokens, hidden)
  DType dtype;    // of x, y, the biases, shared and the residual
  bool int8;
  SharedOutput shared;
  Residual residual;
};

void moe_ffn(const Queue& queue, Scratch& scratch, const MoeFfn& op);

}  // namespace tq::cuda
