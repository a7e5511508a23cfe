// y = x · weightᵀ + bias.
#pragma once

#include <array>

#include "cpu/linear/multiplier.h"

namespace tq::cpu {

struct Linear {
  Layer layer;
  const void* x;  // (tokens, layer.weight.columns)
  void* y;        // (tokens, layer.weight.rows)
  DType dtype;    // of x and y
  int64_t tokens;
  bool int8;  // whether to quantize x
};

void linear(const Machine& machine, const Linear& problem);

// Three of one x, as queries, keys and values are. For a few tokens, threads share all their rows.
void linears(const Machine& machine, const std::array<Linear, 3>& problems);

}  // namespace tq::cpu
