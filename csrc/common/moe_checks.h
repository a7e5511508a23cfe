// The argument checks of the MoE ops that read no tensor's contents, for every back end.
#pragma once

#include <cmath>

#include "common/checks.h"
#include "common/gating.h"

namespace tq {

using OptionalTensor = std::optional<Tensor>;
using OptionalText = std::optional<Text>;

inline void check_shape(const Tensor& t, const char* name, ShapeView shape, const char* meaning) {
  TQ_CHECK(t.sizes().equals(shape), name, " must have shape ", meaning, " = ", shape_text(shape),
           ", got ", shape_text(t.sizes()));
}

inline Gating parse_gating(const Text& activation, double alpha, double limit) {
  using enum Gating::Kind;
  constexpr double kDefaultAlpha = 1.702, kDefaultLimit = 7.0;  // as in the schema
  if (activation == "clamped_swiglu") {
    TQ_CHECK(std::isfinite(alpha), "alpha must be finite, got ", alpha);
    TQ_CHECK(limit > 0, "limit must be positive, got ", limit);
    return {clamped_swiglu, static_cast<float>(alpha), static_cast<float>(limit)};
  }
  constexpr std::pair<std::string_view, Gating::Kind> kPlain[] = {
      {"silu", silu}, {"gelu", gelu}, {"gelu_tanh", gelu_tanh}, {"relu", relu}};
  for (const auto& [name, kind] : kPlain) {
    if (activation != name) continue;
    TQ_CHECK(alpha == kDefaultAlpha && limit == kDefaultLimit,
             "alpha and limit are for activation 'clamped_swiglu' only, got ", alpha, " and ",
             limit, " with '", activation, "'");
    return {kind};
  }
  fail("activation must be one of silu, gelu, gelu_tanh, relu, clamped_swiglu; got '", activation,
       "'");
}

// Gives bind(), which checks a stack of experts. Errors begin with `name`: moe_ffn takes three.
template <class Bind>
auto checked_stack(const char* name, const Tensor& packed, size_t matrix_dims, int64_t out_features,
                   int64_t in_features, Bind bind) try {
  TQ_CHECK(static_cast<size_t>(packed.dim()) == matrix_dims + 1 && packed.size(0) <= kMaxFeatures,
           "packed must be a stack of experts, (experts, panels, ",
           matrix_dims == 2 ? "bytes a panel" : "tiles, bytes a tile", "), got ",
           shape_text(packed.sizes()));
  return bind();
} catch (const std::runtime_error& error) {
  fail(name, " (", out_features, " by ", in_features, " for each expert): ", error.what());
}

inline void check_expert_ids(const Tensor& ids, const Tensor& packed, int64_t tokens) {
  check_same_device(ids, "expert_ids", packed);
  TQ_CHECK(ids.dim() == 2 && ids.size(0) == tokens && ids.size(1) <= kMaxFeatures,
           "expert_ids must have shape (tokens, top_k) with x's ", tokens, " tokens, got ",
           shape_text(ids.sizes()));
  const ScalarType type = ids.scalar_type();
  TQ_CHECK(type == ScalarType::Int || type == ScalarType::Long,
           "expert_ids must be int32 or int64, got ", type);
}

// For a checked stack. Gives x's dtype.
inline DType check_moe_matmul(const Tensor& x, const Tensor& expert_ids, const Tensor& packed,
                              int64_t in_features) {
  check_same_device(x, "x", packed);
  const DType dtype = parse_dtype(x.scalar_type(), "x");
  TQ_CHECK((x.dim() == 2 || x.dim() == 3) && x.size(x.dim() - 1) == in_features,
           "x must have shape (tokens, ", in_features, ") or (tokens, top_k, ", in_features,
           ") to match the weight's in_features, got ", shape_text(x.sizes()));
  check_expert_ids(expert_ids, packed, x.size(0));
  if (x.dim() == 3)
    check_shape(x, "x", {x.size(0), expert_ids.size(1), in_features}, "(tokens, top_k, K)");
  return dtype;
}

// What moe_ffn's stacks can be checked against. Gives x's dtype.
inline DType check_ffn_sizes(const Tensor& x, int64_t intermediate, const OptionalTensor& up,
                             const OptionalTensor& up_scales, const OptionalText& up_format) {
  TQ_CHECK(x.dim() == 2, "x must have shape (tokens, hidden), got ", shape_text(x.sizes()));
  TQ_CHECK(intermediate >= 0 && intermediate <= kMaxFeatures / 2,
           "intermediate_size must be from 0 to ", kMaxFeatures / 2, ", got ", intermediate);
  TQ_CHECK(up.has_value() == up_scales.has_value() && up.has_value() == up_format.has_value(),
           "up, up_scales and up_format must be all given or all None");
  return parse_dtype(x.scalar_type(), "x");
}

inline void check_expert_bias(const OptionalTensor& bias, const char* name, const Tensor& x,
                              ShapeView shape, const char* meaning) {
  if (!bias) return;
  check_same_device(*bias, name, x);
  check_shape(*bias, name, shape, meaning);
  TQ_CHECK(bias->scalar_type() == x.scalar_type(), name, " must have x's dtype, ", x.scalar_type(),
           "; got ", bias->scalar_type());
}

// The rest, for checked stacks.
inline void check_moe_ffn(const Tensor& x, const Tensor& expert_ids, const Tensor& router_weights,
                          const Tensor& gate, const OptionalTensor& up, const Tensor& down,
                          const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
                          int64_t intermediate) {
  check_same_device(x, "x", gate);
  if (up) check_same_device(*up, "up", gate);
  check_same_device(down, "down", gate);
  const int64_t experts = gate.size(0), up_experts = up ? up->size(0) : experts;
  TQ_CHECK(up_experts == experts && down.size(0) == experts,
           "gate, up and down must have the same number of experts, got ", experts, ", ",
           up_experts, " and ", down.size(0));
  check_expert_ids(expert_ids, gate, x.size(0));
  check_same_device(router_weights, "router_weights", gate);
  check_shape(router_weights, "router_weights", expert_ids.sizes(), "(tokens, top_k)");
  const ScalarType type = router_weights.scalar_type();
  TQ_CHECK(type == ScalarType::Double || type == ScalarType::Float ||
               type == ScalarType::BFloat16 || type == ScalarType::Half,
           "router_weights must be float64, float32, bfloat16 or float16, got ", type);
  check_expert_bias(gate_up_bias, "gate_up_bias", x, {experts, 2 * intermediate},
                    "(experts, 2 * intermediate)");
  check_expert_bias(down_bias, "down_bias", x, {experts, x.size(1)}, "(experts, hidden)");
}

}  // namespace tq
