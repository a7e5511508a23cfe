// The calls of the ops of a recurrent layer; see checks.h.
#pragma once

#include "common/layer_calls.h"
#include "common/recurrent.h"

namespace tq {

inline void check_state(const Tensor& state) {
  TQ_CHECK(state.is_contiguous(), "state must be contiguous, got shape ", shape_text(state.sizes()),
           " with strides ", shape_text(state.strides()));
}

// For a checked tensor with dense rows.
inline TokenRows token_rows(const Tensor& t) {
  return {t.const_data_ptr(), t.stride(0), t.stride(1)};
}

struct CausalConvCall {
  const Tensor &x, &state, &weight;
  const OptionalTensor& bias;
  DType dtype;
  bool silu, gated;

  Shape result_shape() const { return {x.size(0), x.size(1), state.size(1)}; }
  ScalarType result_type() const { return x.scalar_type(); }

  // `memory` gives a tensor's dense_rows, or its dense data, and keeps any copy alive.
  template <class Memory>
  Convolution problem(Memory& memory, const Tensor& y) const {
    return {token_rows(memory.dense_rows(x)),
            state.mutable_data_ptr(),
            memory.dense(weight),
            bias ? memory.dense(*bias) : nullptr,
            y.mutable_data_ptr(),
            dtype,
            x.size(0),
            x.size(1),
            int(state.size(1)),
            int(state.size(2)),
            silu,
            gated};
  }
};

inline CausalConvCall check_causal_conv(const Tensor& x, const Tensor& state, const Tensor& weight,
                                        const OptionalTensor& bias, bool silu, bool gated) {
  check_rank(x, "x", 3, "(batch, length, features)");
  const Companions with(x, "x", "the device of x");
  TQ_CHECK(!gated || x.size(2) % 3 == 0, "a gated x must have a multiple of 3 features, got ",
           x.size(2));
  check_rank(weight, "weight", 3, "(channels, 1, taps)");
  const int64_t channels = x.size(2) / (gated ? 3 : 1), taps = weight.size(2);
  TQ_CHECK(taps >= 1 && taps <= kMaxTaps, "weight must have from 1 to ", kMaxTaps, " taps, got ",
           taps);
  with.check(weight, "weight", {channels, 1, taps}, "(channels, 1, taps)");
  with.check(state, "state", {x.size(0), channels, taps}, "(batch, channels, taps)");
  check_state(state);
  if (bias) with.check(*bias, "bias", {channels}, "(channels,)");
  return {x, state, weight, bias, with.dtype, silu, gated};
}

struct GatedDeltaCall {
  const Tensor &qkv, &gate, &write, &step, &state, &log_rate, &step_bias, &norm_weight;
  DType dtype;
  int key_heads;
  float eps;

  Shape result_shape() const { return {gate.size(0), gate.size(1), gate.size(2)}; }
  ScalarType result_type() const { return qkv.scalar_type(); }

  // As CausalConvCall's.
  template <class Memory>
  GatedDelta problem(Memory& memory, const Tensor& y) const {
    const auto rows = [&](const Tensor& t) { return token_rows(memory.dense_rows(t)); };
    const auto vector = [&](const Tensor& t) {
      return FloatVector{memory.dense(t), parse_dtype(t.scalar_type(), "a weight")};
    };
    return {rows(qkv),
            rows(gate),
            rows(write),
            rows(step),
            static_cast<float*>(state.mutable_data_ptr()),
            vector(log_rate),
            vector(step_bias),
            vector(norm_weight),
            y.mutable_data_ptr(),
            dtype,
            qkv.size(0),
            qkv.size(1),
            int(state.size(1)),
            key_heads,
            int(state.size(2)),
            int(state.size(3)),
            eps};
  }
};

inline GatedDeltaCall check_gated_delta(const Tensor& qkv, const Tensor& gate, const Tensor& write,
                                        const Tensor& step, const Tensor& state,
                                        const Tensor& log_rate, const Tensor& step_bias,
                                        const Tensor& norm_weight, double eps) {
  constexpr const char* kStateShape = "(batch, heads, key size, value size)";
  check_rank(qkv, "qkv", 3, "(batch, length, features)");
  const Companions with(qkv, "qkv", "the device of qkv");
  with.check_device(state, "state");
  TQ_CHECK(state.scalar_type() == ScalarType::Float, "state must be float32, got ",
           state.scalar_type());
  check_rank(state, "state", 4, kStateShape);
  const int64_t batch = qkv.size(0), length = qkv.size(1), heads = state.size(1),
                key_dim = state.size(2), value_dim = state.size(3);
  check_shape(state, "state", {batch, heads, key_dim, value_dim}, kStateShape);
  TQ_CHECK(heads >= 1 && heads <= kMaxLayerSize && std::min(key_dim, value_dim) >= 1 &&
               std::max(key_dim, value_dim) <= kMaxStateSide,
           "state must have some heads, and key and value sizes from 1 to ", kMaxStateSide,
           "; got shape ", shape_text(state.sizes()));
  check_state(state);
  const int64_t rest = qkv.size(2) - heads * value_dim, key_heads = rest / (2 * key_dim);
  TQ_CHECK(key_heads >= 1 && rest % (2 * key_dim) == 0 && heads % key_heads == 0,
           "qkv must have 2 * key heads * ", key_dim, " + ", heads * value_dim,
           " features, for a number of key heads that divides ", heads, "; got ", qkv.size(2));
  with.check(gate, "gate", {batch, length, heads * value_dim},
             "(batch, length, heads * value size)");
  with.check(write, "write", {batch, length, heads}, "(batch, length, heads)");
  with.check(step, "step", {batch, length, heads}, "(batch, length, heads)");
  const auto check_vector = [&](const Tensor& t, const char* name, int64_t size, const char* what) {
    with.check_device(t, name);
    parse_dtype(t.scalar_type(), name);
    check_shape(t, name, {size}, what);
  };
  check_vector(log_rate, "log_rate", heads, "(heads,)");
  check_vector(step_bias, "step_bias", heads, "(heads,)");
  check_vector(norm_weight, "norm_weight", value_dim, "(value size,)");
  const float checked_eps = check_norm(with, nullptr, "", 0, eps, "eps", 0).eps;
  return {qkv,       gate,        write,      step,           state,      log_rate,
          step_bias, norm_weight, with.dtype, int(key_heads), checked_eps};
}

}  // namespace tq
