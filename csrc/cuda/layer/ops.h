// The steps between a layer's products, on plain device pointers. Each is one launch, which may
// start early, and none waits.
#pragma once

#include "common/recurrent.h"
#include "cuda/attention/ops.h"

namespace tq::cuda::layer {

// x / sqrt(mean(x^2) + eps) * (offset + weight). The weight has x's type.
struct Norm {
  const void* weight = nullptr;  // null for no norm
  float eps = 0, offset = 0;
};

// Of contiguous matrices (tokens, size).
struct AddNorm {
  const void* x;
  DType dtype;
  int64_t tokens;
  int size;
  const void* update = nullptr;  // null for none, and then there is no sum
  Norm update_norm;
  float scale = 1;
  Norm norm;
  void* sum = nullptr;
  void* normed = nullptr;
};

void add_norm(const Queue& queue, const AddNorm& problem);

// Rows of adjacent numbers. Strides count numbers.
struct Strided {
  const void* data = nullptr;
  int64_t token_stride = 0, head_stride = 0;
};

// The queries, keys or values, and where they go. Without slots, a token is a page of one position.
struct Heads {
  Norm norm;
  int rotation = 1;  // the size of the Hadamard blocks
  attention::Cache target;
};

struct Rope {
  Strided qkv, cos, sin;
  DType dtype;
  int tokens, heads, kv_heads;  // with up to 2^30 heads in all tokens
  int head_dim, rotated;
  Heads queries, keys, values;
  Indices slots;  // of the keys and values, or absent. One out of range is an assertion.
  int page_size = 1;
  int64_t pages = 0;
  Strided balance;                 // FP32, or null
  float* logit_offsets = nullptr;  // (tokens, heads), or null
};

void rope(const Queue& queue, const Rope& problem);

struct Choice {
  int64_t tokens;
  int experts, top_k;
  bool normalize;
  int32_t* ids;          // (tokens, top_k)
  float* weights;        // likewise
  float* shared_weight;  // (tokens,), or null
};

// A contiguous matrix of floats.
struct Gate {
  const void* data = nullptr;
  DType dtype{};
};

struct Route {
  const void* x;  // (tokens, size), contiguous
  DType dtype;
  int size;
  Norm norm;
  Gate router, shared_gate;
  void* normed;
  Choice choice;
};

// `route` reads the router's weight again for each token, so more of them need a matrix product.
bool routes_in_one_launch(const Choice& choice);
void route(const Queue& queue, Scratch& scratch, const Route& problem);

// The end of `route`, from logits (tokens, experts) and the shared gate's (tokens,).
void choose(const Queue& queue, const Choice& choice, const float* logits,
            const float* shared_logits);

void causal_conv(const Queue& queue, const Convolution& problem);
void gated_delta(const Queue& queue, const GatedDelta& problem);

}  // namespace tq::cuda::layer
