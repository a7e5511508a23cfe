// The calls of the ops between a layer's products; see checks.h.
#pragma once

#include "common/kv_calls.h"

namespace tq {

// Keeps a row's columns, and counts of rows, within 32 bits.
inline constexpr int64_t kMaxLayerSize = int64_t{1} << 30;

inline float check_finite(double value, const char* name) {
  TQ_CHECK(std::abs(value) <= FLT_MAX, name, " must be a finite float32 number, got ", value);
  return static_cast<float>(value);
}

// The tensors that go with an op's activations: on their device, and as a rule of their dtype.
class Companions {
 public:
  Companions(const Tensor& x, const char* name, const char* place)
      : dtype(parse_dtype(x.scalar_type(), name)), check_device(x, place), x_(x), name_(name) {
    TQ_CHECK(x.dim() >= 1, name, " must have shape (..., features), got ()");
    TQ_CHECK(x.sizes().back() <= kMaxLayerSize, name, " must have at most ", kMaxLayerSize,
             " features, got ", x.sizes().back());
  }

  void check(const Tensor& t, const char* name, ShapeView shape, const char* meaning) const {
    check_device(t, name);
    TQ_CHECK(t.scalar_type() == x_.scalar_type(), name, " must have ", name_, "'s dtype, ",
             x_.scalar_type(), "; got ", t.scalar_type());
    check_shape(t, name, shape, meaning);
  }

  const DType dtype;
  const SameDevice check_device;

 private:
  const Tensor& x_;
  const char* name_;
};

// x / sqrt(mean(x^2) + eps) * (offset + weight)
struct NormCall {
  const Tensor* weight;  // null for no norm
  float eps, offset;
};

inline NormCall check_norm(const Companions& x, const Tensor* weight, const char* name,
                           int64_t size, double eps, const char* eps_name, double offset) {
  if (weight) x.check(*weight, name, {size}, "(features,)");
  TQ_CHECK(eps >= 0 && eps <= FLT_MAX, eps_name, " must be finite and not negative, got ", eps);
  return {weight, static_cast<float>(eps), check_finite(offset, "offset")};
}

inline const Tensor* if_given(const OptionalTensor& t) { return t ? &*t : nullptr; }

struct AddNormCall {
  const Tensor& x;
  const OptionalTensor& update;
  DType dtype;
  NormCall update_norm, norm;
  float scale;
};

inline AddNormCall check_add_norm(const Tensor& x, const OptionalTensor& update,
                                  const OptionalTensor& update_weight, double update_eps,
                                  const OptionalTensor& weight, double eps, double offset,
                                  double scale) {
  const Companions with(x, "x", "the device of x");
  if (update) with.check(*update, "update", x.sizes(), "x.shape");
  TQ_CHECK(update || !update_weight, "update_weight needs an update, got None");
  const int64_t size = x.sizes().back();
  return {x,
          update,
          with.dtype,
          check_norm(with, if_given(update_weight), "update_weight", size, update_eps, "update_eps",
                     offset),
          check_norm(with, if_given(weight), "weight", size, eps, "eps", offset),
          check_finite(scale, "scale")};
}

struct RopeCall {
  const Tensor &qkv, &cos, &sin;
  DType dtype;
  int heads, kv_heads, head_dim;
  NormCall query_norm, key_norm;
};

inline RopeCall check_rope(const Tensor& qkv, const Tensor& cos, const Tensor& sin, int64_t heads,
                           int64_t kv_heads, const OptionalTensor& query_weight,
                           const OptionalTensor& key_weight, double eps, double offset) {
  check_rank(qkv, "qkv", 2, "(tokens, (heads + 2 * kv_heads) * head size)");
  const Companions with(qkv, "qkv", "the device of qkv");
  TQ_CHECK(kv_heads > 0 && heads > 0 && heads <= kMaxLayerSize && heads % kv_heads == 0,
           "heads must be a positive multiple of kv_heads, up to ", kMaxLayerSize, "; got ", heads,
           " and ", kv_heads);
  const int64_t all = heads + 2 * kv_heads;
  TQ_CHECK(qkv.size(1) % all == 0, "qkv must have a multiple of heads + 2 * kv_heads = ", all,
           " features, got ", qkv.size(1));
  const int dim = check_head_dim(qkv.size(1) / all, "qkv");
  check_rank(cos, "cos", 2, "(tokens, rotated features)");
  const int64_t rotated = cos.size(1);
  TQ_CHECK(rotated % 2 == 0 && rotated <= dim,
           "cos must have an even number of features, up to the head size, ", dim, "; got ",
           rotated);
  with.check(cos, "cos", {qkv.size(0), rotated}, "(tokens, rotated features)");
  with.check(sin, "sin", cos.sizes(), "cos.shape");
  return {qkv,
          cos,
          sin,
          with.dtype,
          static_cast<int>(heads),
          static_cast<int>(kv_heads),
          dim,
          check_norm(with, if_given(query_weight), "query_weight", dim, eps, "eps", offset),
          check_norm(with, if_given(key_weight), "key_weight", dim, eps, "eps", offset)};
}

inline KvRows check_pool_for(const RopeCall& call, const Tensor& pool, const char* name,
                             const KvFormat& format) {
  check_rank(pool, name, 4, kPoolShape);
  const KvRows rows = check_stored(pool, name, format);
  const int block = format.is_quantized ? kKvBlock : 1;
  const int padded = (call.head_dim + block - 1) / block * block;
  TQ_CHECK(pool.size(1) == call.kv_heads && rows.dim == padded, name, " must have ", call.kv_heads,
           " heads of size ", padded, ", got ", pool.size(1), " of size ", rows.dim);
  check_writable(pool, name);
  return rows;
}

struct RopeWriteCall : RopeCall {
  KvRows keys, values;
  const Tensor& slots;
  const OptionalTensor& balance;  // (tokens, kv heads, 2 * head size)
  int key_rotation, value_rotation;
  bool with_offsets;
};

inline RopeWriteCall check_rope_write(
    const Tensor& qkv, const Tensor& cos, const Tensor& sin, int64_t heads, int64_t kv_heads,
    const OptionalTensor& query_weight, const OptionalTensor& key_weight, double eps, double offset,
    const Tensor& key_pool, const Tensor& value_pool, const Tensor& slots, const Text& key_format,
    const Text& value_format, const OptionalTensor& balance, int64_t key_rotation,
    int64_t value_rotation, bool with_offsets) {
  const RopeCall rope =
      check_rope(qkv, cos, sin, heads, kv_heads, query_weight, key_weight, eps, offset);
  const SameDevice check_device(qkv, "the device of qkv");
  check_device(key_pool, "key_pool");
  check_device(value_pool, "value_pool");
  check_device(slots, "slots");
  check_device(balance, "balance");
  const KvRows keys =
      check_pool_for(rope, key_pool, "key_pool", parse_kv_format(key_format, "key_format"));
  const KvRows values =
      check_pool_for(rope, value_pool, "value_pool", parse_kv_format(value_format, "value_format"));
  check_same_positions(key_pool, "key_pool", value_pool, "value_pool");
  check_index_dtype(slots, "slots");
  check_shape(slots, "slots", {qkv.size(0)}, "(tokens,)");
  if (balance) {
    TQ_CHECK(balance->scalar_type() == ScalarType::Float, "balance must be float32, got ",
             balance->scalar_type());
    check_shape(*balance, "balance", {qkv.size(0), kv_heads, 2 * rope.head_dim},
                "(tokens, kv_heads, 2 * head size)");
  }
  return {rope,
          keys,
          values,
          slots,
          balance,
          check_rotation(key_rotation, "key_rotation", keys.dim),
          check_rotation(value_rotation, "value_rotation", values.dim),
          with_offsets};
}

struct RouteCall {
  const Tensor& x;
  DType dtype;
  NormCall norm;
  const Tensor& router_weight;
  const OptionalTensor& shared_gate;
  int top_k;
  bool normalize;
};

inline RouteCall check_route(const Tensor& x, const Tensor& norm_weight, double eps, double offset,
                             const Tensor& router_weight, int64_t top_k, bool normalize,
                             const OptionalTensor& shared_gate) {
  check_rank(x, "x", 2, "(tokens, features)");
  const Companions with(x, "x", "the device of x");
  const int64_t size = x.size(1);
  const NormCall norm = check_norm(with, &norm_weight, "norm_weight", size, eps, "eps", offset);
  with.check_device(router_weight, "router_weight");
  parse_dtype(router_weight.scalar_type(), "router_weight");
  check_rank(router_weight, "router_weight", 2, "(experts, features)");
  const int64_t experts = router_weight.size(0);
  TQ_CHECK(experts <= kMaxLayerSize, "router_weight must have at most ", kMaxLayerSize,
           " experts, got ", experts);
  check_shape(router_weight, "router_weight", {experts, size}, "(experts, features)");
  TQ_CHECK(top_k >= 1 && top_k <= experts, "top_k must be from 1 to the ", experts,
           " experts, got ", top_k);
  if (shared_gate) {
    with.check_device(shared_gate, "shared_gate");
    parse_dtype(shared_gate->scalar_type(), "shared_gate");
    check_shape(*shared_gate, "shared_gate", {1, size}, "(1, features)");
  }
  return {x, with.dtype, norm, router_weight, shared_gate, static_cast<int>(top_k), normalize};
}

}  // namespace tq
