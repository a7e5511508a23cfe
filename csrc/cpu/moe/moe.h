// Products with a stack of experts' weights, each token going to `top_k` of them.
#pragma once

#include "cpu/linear/multiplier.h"

namespace tq::cpu {

struct ExpertChoices {
  const int32_t* ids;  // (tokens, top_k): each an index into the stacks, or kNoExpert
  int64_t tokens;
  int64_t top_k;
};

struct Experts {
  Weight weight;  // the first of the stack
  bool int8;      // whether to quantize its input
};

struct MoeMatmul {
  ExpertChoices choices;
  Experts experts;
  const void* x;  // (tokens, columns), or (tokens, top_k, columns) if `x_per_choice`
  bool x_per_choice;
  void* y;      // (tokens, top_k, rows); zero where there is no expert
  DType dtype;  // of x and y
};

void moe_matmul(const Machine& machine, const MoeMatmul& problem);

// y = the sum over choices of router_weight * down(gating(gate(x), up(x))).
struct MoeFfn {
  ExpertChoices choices;
  const float* router_weights;  // (tokens, top_k)
  Experts gate;                 // its first `intermediate` rows
  Experts up;                   // its last `intermediate` rows; it may be the same stack as `gate`
  Experts down;                 // (hidden, intermediate)
  const void* gate_up_bias;     // (experts, 2 * intermediate) or null
  const void* down_bias;        // (experts, hidden) or null
  Gating gating;
  const void* x;  // (tokens, hidden)
  void* y;        // (tokens, hidden)
  DType dtype;    // of x, y and the biases
};

void moe_ffn(const Machine& machine, const MoeFfn& problem);

}  // namespace tq::cpu
