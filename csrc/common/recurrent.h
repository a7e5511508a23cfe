// The problems of causal_conv and gated_delta, as the kernels of all back ends take them.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace tq {

// A GPU thread keeps a channel's inputs, and a block keeps a head's state, in registers.
inline constexpr int kMaxTaps = 8, kMaxStateSide = 128;

// (batch, length, features), with adjacent features. Strides count numbers.
struct TokenRows {
  const void* data;
  int64_t sequence_stride, token_stride;
};

// A contiguous vector.
struct FloatVector {
  const void* data;
  DType dtype;
};

// All have `dtype`, and all but x are contiguous.
struct Convolution {
  TokenRows x;         // if gated: the input's gate, the output's gate and the input, side by side
  void* state;         // (batch, channels, taps): the latest inputs, the oldest first
  const void* weight;  // (channels, taps)
  const void* bias;    // (channels,), or null
  void* y;             // (batch, length, channels)
  DType dtype;
  int64_t batch, length;
  int channels, taps;
  bool silu, gated;
};

inline constexpr float kUnitEps = 1e-6f;  // under the root, where a query or key gets length 1

struct GatedDelta {
  TokenRows qkv, gate, write, step;
  float* state;  // (batch, heads, key_dim, value_dim)
  FloatVector log_rate, step_bias, norm_weight;
  void* y;      // (batch, length, heads, value_dim)
  DType dtype;  // of the rows and of y
  int64_t batch, length;
  int heads, key_heads, key_dim, value_dim;
  float eps;
};

}  // namespace tq
