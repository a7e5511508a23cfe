// All of a decoder layer before its attention, and all after.
#pragma once

#include "cpu/layer/parts.h"

namespace tq::cpu {

// A call's activations: (batch, length, any width) of one type.
struct Pass {
  // x: (batch, length, hidden).
  explicit Pass(const Tensor& x);
  Pass(ScalarType type, int64_t batch, int64_t length, int64_t hidden)
      : type(type), batch(batch), length(length), hidden(hidden) {}

  int64_t tokens() const { return batch * length; }

  Machine machine = torch_machine();
  const ScalarType type;
  const DType dtype = parse_dtype(type, "x");
  int64_t batch, length, hidden;
};

// Each is (batch, its heads, length, head_dim).
struct Heads {
  void *query, *key, *value;
};

struct HeadSizes {
  explicit HeadSizes(const BeforeAttention& part);

  int64_t head_dim, query_heads, kv_heads;
};

void normalize(const Pass& pass, const Norm& norm, const void* x, void* y);

// With no projections in `part`, x holds queries, keys and values side by side already.
void before_attention(const Pass& pass, const Parts& parts, const BeforeAttention& part,
                      const void* x, const Tensor& cos, const Tensor& sin, const Heads& out);

// x is the layer's input, y its output, and attended: (batch, heads, length, head_dim).
void after_attention(const Pass& pass, const Parts& parts, const AfterAttention& part,
                     const void* x, const void* attended, int64_t heads, int64_t head_dim, void* y);

}  // namespace tq::cpu
