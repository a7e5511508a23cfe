// y = x · weightᵀ + bias.
#pragma once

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

}  // namespace tq::cpu
