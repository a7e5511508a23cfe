// y = x · weightᵀ + bias.
#pragma once

#include "cpu/multiplier.h"

namespace tq::cpu {

struct Linear {
  Weight weight;
  const void* x;     // (tokens, weight.columns)
  const void* bias;  // (weight.rows,) or null
  void* y;           // (tokens, weight.rows)
  DType dtype;       // of x, bias and y
  int64_t tokens;
  bool int8;  // whether to quantize x
};

void linear(const Machine& machine, const Linear& problem);

}  // namespace tq::cpu
