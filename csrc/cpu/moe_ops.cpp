// The CPU bindings of moe_matmul and moe_ffn.
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "cpu/binding.h"
#include "cpu/moe.h"
#include "cpu/routing.h"

namespace tq::cpu {
namespace {

using OptionalTensor = std::optional<Tensor>;
using OptionalText = std::optional<Text>;

// A checked stack of experts. Errors begin with `name`, since moe_ffn takes three.
BoundWeight bind_stack(const char* name, const Tensor& packed, const Tensor& scales,
                       const Text& format, int64_t out_features, int64_t in_features) try {
  TQ_CHECK(packed.dim() == kMatrixDims + 1 && packed.size(0) <= kMaxFeatures,
           "packed must be a stack of experts, (experts, panels, bytes a panel), got ",
           shape_text(packed.sizes()));
  return {packed, scales, parse_format(format), out_features, in_features};
} catch (const std::runtime_error& error) {
  fail(name, " (", out_features, " by ", in_features, " for each expert): ", error.what());
}

Experts experts_of(const Weight& weight, const OptionalText& activations) {
  return {weight, wants_int8(activations, !weight.format->is_fpx())};
}

void check_shape(const Tensor& t, const char* name, ShapeView shape, const char* meaning) {
  TQ_CHECK(t.sizes().equals(shape), name, " must have shape ", meaning, " = ", shape_text(shape),
           ", got ", shape_text(t.sizes()));
}

template <class Id>
std::vector<int32_t> checked_ids(const Tensor& dense, int64_t experts) {
  const Id* values = static_cast<const Id*>(dense.const_data_ptr());
  const int64_t count = dense.numel();
  for (int64_t i = 0; i < count; ++i) {
    TQ_CHECK(values[i] >= kNoExpert && values[i] < experts, "expert_ids must be from 0 to ",
             experts - 1, ", or -1 for no expert; got ", values[i], " at index (",
             i / dense.size(1), ", ", i % dense.size(1), ")");
  }
  return {values, values + count};
}

std::vector<int32_t> read_ids(const Tensor& ids, const Tensor& packed, int64_t tokens) {
  check_same_device(ids, "expert_ids", packed);
  TQ_CHECK(ids.dim() == 2 && ids.size(0) == tokens && ids.size(1) <= kMaxFeatures,
           "expert_ids must have shape (tokens, top_k) with x's ", tokens, " tokens, got ",
           shape_text(ids.sizes()));
  const ScalarType type = ids.scalar_type();
  TQ_CHECK(type == ScalarType::Int || type == ScalarType::Long,
           "expert_ids must be int32 or int64, got ", type);
  const auto read = type == ScalarType::Int ? checked_ids<int32_t> : checked_ids<int64_t>;
  return read(as_contiguous(ids), packed.size(0));
}

std::vector<float> read_router_weights(const Tensor& weights, const Tensor& ids) {
  check_same_device(weights, "router_weights", ids);
  check_shape(weights, "router_weights", ids.sizes(), "(tokens, top_k)");
  const ScalarType type = weights.scalar_type();
  TQ_CHECK(type == ScalarType::Double || type == ScalarType::Float ||
               type == ScalarType::BFloat16 || type == ScalarType::Half,
           "router_weights must be float64, float32, bfloat16 or float16, got ", type);
  const Tensor dense = as_contiguous(weights);
  std::vector<float> values(dense.numel());
  if (type == ScalarType::Double) {
    std::copy_n(static_cast<const double*>(dense.const_data_ptr()), values.size(), values.data());
  } else {
    active_isa().kernels.to_floats(dense.const_data_ptr(), parse_dtype(type, "router_weights"),
                                   values.size(), values.data());
  }
  return values;
}

DenseBias read_bias(const OptionalTensor& bias, const char* name, const Tensor& x, ShapeView shape,
                    const char* meaning) {
  if (bias) {
    check_same_device(*bias, name, x);
    check_shape(*bias, name, shape, meaning);
    TQ_CHECK(bias->scalar_type() == x.scalar_type(), name, " must have x's dtype, ",
             x.scalar_type(), "; got ", bias->scalar_type());
  }
  return DenseBias(bias);
}

Gating parse_gating(const Text& activation, double alpha, double limit) {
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

Tensor moe_matmul_op(const Tensor& x, const Tensor& expert_ids, const Tensor& packed,
                     const Tensor& scales, const Text& format, int64_t out_features,
                     int64_t in_features, const OptionalText& activations) {
  const BoundWeight weight =
      bind_stack("weight", packed, scales, format, out_features, in_features);
  check_same_device(x, "x", packed);
  const DType dtype = parse_dtype(x.scalar_type(), "x");
  TQ_CHECK((x.dim() == 2 || x.dim() == 3) && x.size(x.dim() - 1) == in_features,
           "x must have shape (tokens, ", in_features, ") or (tokens, top_k, ", in_features,
           ") to match the weight's in_features, got ", shape_text(x.sizes()));
  const std::vector<int32_t> ids = read_ids(expert_ids, packed, x.size(0));
  const int64_t tokens = x.size(0), top_k = expert_ids.size(1);
  if (x.dim() == 3) check_shape(x, "x", {tokens, top_k, in_features}, "(tokens, top_k, K)");

  const Tensor dense_x = as_contiguous(x);
  const Tensor y = allocate({tokens, top_k, out_features}, x.scalar_type());
  moe_matmul(torch_machine(), {.choices = {ids.data(), tokens, top_k},
                               .experts = experts_of(weight, activations),
                               .x = dense_x.const_data_ptr(),
                               .x_per_choice = x.dim() == 3,
                               .y = y.mutable_data_ptr(),
                               .dtype = dtype});
  return y;
}

Tensor moe_ffn_op(const Tensor& x, const Tensor& expert_ids, const Tensor& router_weights,
                  const Tensor& gate, const Tensor& gate_scales, const Text& gate_format,
                  const OptionalTensor& up, const OptionalTensor& up_scales,
                  const OptionalText& up_format, const Tensor& down, const Tensor& down_scales,
                  const Text& down_format, const OptionalTensor& gate_up_bias,
                  const OptionalTensor& down_bias, int64_t intermediate, const Text& activation,
                  double alpha, double limit, const OptionalText& activations) {
  TQ_CHECK(x.dim() == 2, "x must have shape (tokens, hidden), got ", shape_text(x.sizes()));
  TQ_CHECK(intermediate >= 0 && intermediate <= kMaxFeatures / 2,
           "intermediate_size must be from 0 to ", kMaxFeatures / 2, ", got ", intermediate);
  TQ_CHECK(up.has_value() == up_scales.has_value() && up.has_value() == up_format.has_value(),
           "up, up_scales and up_format must be all given or all None");
  const DType dtype = parse_dtype(x.scalar_type(), "x");
  const int64_t tokens = x.size(0), hidden = x.size(1);
  const BoundWeight gate_weight = bind_stack("gate", gate, gate_scales, gate_format,
                                             up ? intermediate : 2 * intermediate, hidden);
  const BoundWeight up_weight =
      up ? bind_stack("up", *up, *up_scales, *up_format, intermediate, hidden) : gate_weight;
  const BoundWeight down_weight =
      bind_stack("down", down, down_scales, down_format, hidden, intermediate);
  check_same_device(x, "x", gate);
  const int64_t experts = gate.size(0), up_experts = up ? up->size(0) : experts;
  TQ_CHECK(up_experts == experts && down.size(0) == experts,
           "gate, up and down must have the same number of experts, got ", experts, ", ",
           up_experts, " and ", down.size(0));

  const std::vector<int32_t> ids = read_ids(expert_ids, gate, tokens);
  const std::vector<float> weights = read_router_weights(router_weights, expert_ids);
  const DenseBias first_bias = read_bias(
      gate_up_bias, "gate_up_bias", x, {experts, 2 * intermediate}, "(experts, 2 * intermediate)");
  const DenseBias second_bias =
      read_bias(down_bias, "down_bias", x, {experts, hidden}, "(experts, hidden)");
  const Tensor dense_x = as_contiguous(x);
  const Tensor y = allocate({tokens, hidden}, x.scalar_type());
  moe_ffn(torch_machine(), {.choices = {ids.data(), tokens, expert_ids.size(1)},
                            .router_weights = weights.data(),
                            .gate = experts_of(gate_weight, activations),
                            .up = experts_of(up_weight, activations),
                            .down = experts_of(down_weight, activations),
                            .gate_up_bias = first_bias.data(),
                            .down_bias = second_bias.data(),
                            .gating = parse_gating(activation, alpha, limit),
                            .x = dense_x.const_data_ptr(),
                            .y = y.mutable_data_ptr(),
                            .dtype = dtype});
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("moe_matmul", TORCH_BOX(&moe_matmul_op));
  m.impl("moe_ffn", TORCH_BOX(&moe_ffn_op));
}

}  // namespace tq::cpu
