// The calls of the MoE ops; see checks.h.
#pragma once

#include <cmath>

#include "common/gating.h"
#include "common/weight_checks.h"

namespace tq {

inline constexpr double kDefaultAlpha = 1.702, kDefaultLimit = 7.0;  // as in the schema

inline Gating parse_gating(const Text& activation, double alpha, double limit) {
  using enum Gating::Kind;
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

inline SameDevice same_device_as_experts(const Tensor& packed) {
  return {
      packed, kWeightDevice,
      ". Move the experts with .to(), or if they are to stay behind, set QuantExperts.keep_on_cpu"};
}

// Errors begin with `name`, since moe_ffn takes three stacks.
template <class Layout>
PackedWeight check_experts(const char* name, const Tensor& packed, const Tensor& scales,
                           const Text& format, int64_t out_features, int64_t in_features) try {
  TQ_CHECK(packed.dim() == Layout::kDims + 1 && packed.size(0) <= kMaxFeatures,
           "packed must be one stack of experts, with ", Layout::kDims + 1, " dimensions; got ",
           shape_text(packed.sizes()));
  return check_weight<Layout>(packed, scales, parse_format(format), out_features, in_features);
} catch (const std::runtime_error& error) {
  fail(name, " (", out_features, " by ", in_features, " for each expert): ", error.what());
}

inline void check_expert_ids(const Tensor& ids, int64_t tokens) {
  TQ_CHECK(ids.dim() == 2 && ids.size(0) == tokens && ids.size(1) <= kMaxFeatures,
           "expert_ids must have shape (tokens, top_k) with x's ", tokens, " tokens, got ",
           shape_text(ids.sizes()));
  check_index_dtype(ids, "expert_ids");
}

struct MoeMatmulCall {
  const Tensor& x;           // (tokens, columns), or (tokens, top_k, columns)
  const Tensor& expert_ids;  // (tokens, top_k)
  PackedWeight weight;
  DType dtype;
  std::optional<bool> int8;
  Shape result_shape;
};

template <class Layout>
MoeMatmulCall check_moe_matmul(const Tensor& x, const Tensor& expert_ids, const Tensor& packed,
                               const Tensor& scales, const Text& format, int64_t out_features,
                               int64_t in_features, const OptionalText& activations) {
  const SameDevice check_device = same_device_as_experts(packed);
  check_device(x, "x");
  check_device(expert_ids, "expert_ids");
  const PackedWeight weight =
      check_experts<Layout>("weight", packed, scales, format, out_features, in_features);
  const DType dtype = parse_dtype(x.scalar_type(), "x");
  TQ_CHECK((x.dim() == 2 || x.dim() == 3) && x.sizes().back() == in_features,
           "x must have shape (tokens, ", in_features, ") or (tokens, top_k, ", in_features,
           ") to match the weight's in_features, got ", shape_text(x.sizes()));
  check_expert_ids(expert_ids, x.size(0));
  if (x.dim() == 3)
    check_shape(x, "x", {x.size(0), expert_ids.size(1), in_features}, "(tokens, top_k, K)");
  return {x,
          expert_ids,
          weight,
          dtype,
          parse_activations(activations),
          with_tail(expert_ids.sizes(), 0, {out_features})};
}

struct MoeFfnCall {
  const Tensor& x;                    // (tokens, hidden)
  const Tensor& expert_ids;           // (tokens, top_k)
  const Tensor& router_weights;       // likewise
  std::optional<DType> router_dtype;  // none for float64
  PackedWeight gate;                  // followed by up's rows, if there is no `up`
  std::optional<PackedWeight> up;
  PackedWeight down;
  const OptionalTensor& gate_up_bias;
  const OptionalTensor& down_bias;
  Gating gating;
  DType dtype;  // of x and the biases
  std::optional<bool> int8;
};

inline std::optional<DType> parse_router_dtype(ScalarType type) {
  if (type == ScalarType::Double) return std::nullopt;
  TQ_CHECK(type == ScalarType::Float || type == ScalarType::BFloat16 || type == ScalarType::Half,
           "router_weights must be float64, float32, bfloat16 or float16, got ", type);
  return parse_dtype(type, "router_weights");
}

inline void check_expert_bias(const OptionalTensor& bias, const char* name, const Tensor& x,
                              ShapeView shape, const char* meaning) {
  if (!bias) return;
  check_shape(*bias, name, shape, meaning);
  check_bias_dtype(*bias, name, x);
}

template <class Layout>
MoeFfnCall check_moe_ffn(const Tensor& x, const Tensor& expert_ids, const Tensor& router_weights,
                         const Tensor& gate, const Tensor& gate_scales, const Text& gate_format,
                         const OptionalTensor& up, const OptionalTensor& up_scales,
                         const OptionalText& up_format, const Tensor& down,
                         const Tensor& down_scales, const Text& down_format,
                         const OptionalTensor& gate_up_bias, const OptionalTensor& down_bias,
                         int64_t intermediate, const Text& activation, double alpha, double limit,
                         const OptionalText& activations) {
  const SameDevice check_device = same_device_as_experts(gate);
  check_device(x, "x");
  check_device(expert_ids, "expert_ids");
  check_device(router_weights, "router_weights");
  check_device(up, "up");
  check_device(down, "down");
  check_device(gate_up_bias, "gate_up_bias");
  check_device(down_bias, "down_bias");
  check_rank(x, "x", 2, "(tokens, hidden)");
  TQ_CHECK(intermediate >= 0 && intermediate <= kMaxFeatures / 2,
           "intermediate_size must be from 0 to ", kMaxFeatures / 2, ", got ", intermediate);
  TQ_CHECK(up.has_value() == up_scales.has_value() && up.has_value() == up_format.has_value(),
           "up, up_scales and up_format must be all given or all None");

  const int64_t hidden = x.size(1), gate_rows = up ? intermediate : 2 * intermediate;
  MoeFfnCall call{
      .x = x,
      .expert_ids = expert_ids,
      .router_weights = router_weights,
      .router_dtype = parse_router_dtype(router_weights.scalar_type()),
      .gate = check_experts<Layout>("gate", gate, gate_scales, gate_format, gate_rows, hidden),
      .down = check_experts<Layout>("down", down, down_scales, down_format, hidden, intermediate),
      .gate_up_bias = gate_up_bias,
      .down_bias = down_bias,
      .gating = parse_gating(activation, alpha, limit),
      .dtype = parse_dtype(x.scalar_type(), "x"),
      .int8 = parse_activations(activations)};
  if (up)
    call.up.emplace(check_experts<Layout>("up", *up, *up_scales, *up_format, intermediate, hidden));

  const int64_t experts = gate.size(0), up_experts = up ? up->size(0) : experts;
  TQ_CHECK(up_experts == experts && down.size(0) == experts,
           "gate, up and down must have the same number of experts, got ", experts, ", ",
           up_experts, " and ", down.size(0));
  check_expert_ids(expert_ids, x.size(0));
  check_shape(router_weights, "router_weights", expert_ids.sizes(), "(tokens, top_k)");
  check_expert_bias(gate_up_bias, "gate_up_bias", x, {experts, 2 * intermediate},
                    "(experts, 2 * intermediate)");
  check_expert_bias(down_bias, "down_bias", x, {experts, hidden}, "(experts, hidden)");
  return call;
}

}  // namespace tq
