// The small steps between the matrix products of a decoder layer. In torch each is five to ten
// ops, whose fixed cost rules decoding. Here each is one pass in FP32, rounded once at the end.
#pragma once

#include <vector>

#include "cpu/linear/multiplier.h"

namespace tq::cpu {

// y = x / sqrt(mean(x^2) + epsilon) * weight
struct Norm {
  std::vector<float> weight;
  float epsilon;
};

// sum = x + scale * update, if there is an update; y = norm(sum), if there is a norm.
// All are (tokens, size).
struct AddAndNorm {
  const void* x;
  const void* update;
  float scale;
  void* sum;
  void* y;
  DType dtype;
  int64_t tokens, size;
};

void add_and_norm(const Machine& machine, const Norm* norm, const AddAndNorm& problem);

// RoPE on the first `rotated` values of each head, pairing value i with value i + rotated / 2.
struct Rotation {
  const void* x;     // (batch, length, heads, head_dim)
  int64_t x_stride;  // from token to token
  const void* cos;   // (batch or 1, length, rotated)
  const void* sin;
  bool shares_angles;  // whether cos and sin have a batch of 1
  void* y;             // (batch, heads, length, head_dim)
  DType dtype;
  int64_t batch, length, heads, head_dim, rotated;
};

// `norm`, if not null, applies to each head first.
void rotate_heads(const Machine& machine, const Norm* norm, const Rotation& problem);

// x: (batch, heads, length, head_bytes), to y: (batch, length, heads, head_bytes).
void join_heads(const Machine& machine, const void* x, void* y, int64_t batch, int64_t length,
                int64_t heads, int64_t head_bytes);

// The top_k largest of softmax(x weight^T), largest first.
struct Route {
  const void* x;  // (tokens, hidden)
  DType dtype;
  const void* weight;  // (experts, hidden)
  DType weight_dtype;
  bool renormalize;  // whether the chosen probabilities are scaled to sum to 1
  int32_t* ids;      // (tokens, top_k)
  float* shares;     // (tokens, top_k)
  int64_t tokens, hidden, experts, top_k;
};

void route(const Machine& machine, const Route& problem);

}  // namespace tq::cpu
