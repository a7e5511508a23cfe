// The calls of the products with a norm, a gating and a residual around them; see checks.h.
#pragma once

#include "common/layer_calls.h"
#include "common/moe_calls.h"

namespace tq {

inline constexpr size_t kMaxFusedWeights = 3;

// tensor + scale * a result
struct ResidualCall {
  const OptionalTensor& tensor;
  float scale;
};

inline ResidualCall check_residual(const Companions& x, const OptionalTensor& residual,
                                   double scale, ShapeView result_shape) {
  if (residual) x.check(*residual, "residual", result_shape, "result.shape");
  TQ_CHECK(residual || scale == 1, "residual_scale must be 1 if residual is None, got ", scale);
  return {residual, check_finite(scale, "residual_scale")};
}

inline std::vector<const Format*> parse_formats(std::string_view names) {
  std::vector<const Format*> formats;
  for (size_t start = 0, end; start <= names.size(); start = end + 1) {
    end = std::min(names.find(' ', start), names.size());
    formats.push_back(&parse_format(names.substr(start, end - start)));
  }
  return formats;
}

// Errors begin with the weight's place in the lists.
template <class Layout>
PackedWeight check_projection(size_t index, const Companions& x, const Tensor& packed,
                              const Tensor& scales, const OptionalTensor& bias,
                              const Format& format, int64_t out_features, int64_t in_features) try {
  x.check_device(packed, "packed");
  const PackedWeight weight =
      check_weight<Layout>(packed, scales, format, out_features, in_features);
  check_one_matrix(weight, "fused_linear");
  if (bias) x.check(*bias, "bias", {out_features}, "(out_features,)");
  return weight;
} catch (const std::runtime_error& error) {
  fail("weight ", index, ": ", error.what());
}

struct FusedLinearCall {
  const Tensor& x;  // (..., columns)
  std::vector<PackedWeight> weights;
  const std::vector<OptionalTensor>& biases;
  NormCall norm;
  std::optional<Gating> gating;
  ResidualCall residual;
  DType dtype;
  std::optional<bool> int8;
  Shape result_shape;
};

template <class Layout>
FusedLinearCall check_fused_linear(const Tensor& x, const std::vector<Tensor>& packed,
                                   const std::vector<Tensor>& scales,
                                   const std::vector<OptionalTensor>& biases, const Text& names,
                                   const std::vector<int64_t>& out_features, int64_t in_features,
                                   const OptionalTensor& norm_weight, double eps, double offset,
                                   const OptionalText& activation, const OptionalTensor& residual,
                                   double residual_scale, const OptionalText& activations) {
  const Companions with(x, "x", "the device of x");
  const std::vector<const Format*> formats = parse_formats(names);
  const size_t count = packed.size();
  TQ_CHECK(count >= 1 && count <= kMaxFusedWeights && scales.size() == count &&
               biases.size() == count && formats.size() == count && out_features.size() == count,
           "packed, scales, biases, formats and out_features must each name the same 1 to ",
           kMaxFusedWeights, " weights, got ", count, ", ", scales.size(), ", ", biases.size(),
           ", ", formats.size(), " and ", out_features.size());
  std::vector<PackedWeight> weights;
  int64_t rows = 0;
  for (size_t i = 0; i < count; ++i) {
    weights.push_back(check_projection<Layout>(i, with, packed[i], scales[i], biases[i],
                                               *formats[i], out_features[i], in_features));
    rows += out_features[i];
  }
  TQ_CHECK(rows <= kMaxFeatures, "out_features must add up to at most ", kMaxFeatures, ", got ",
           rows);
  TQ_CHECK(x.sizes().back() == in_features, "x must have shape (..., ", in_features,
           ") to match the weights' in_features, got ", shape_text(x.sizes()));
  std::optional<Gating> gating;
  if (activation) {
    gating = parse_gating(*activation, kDefaultAlpha, kDefaultLimit);
    TQ_CHECK(count == 1 ? rows % 2 == 0 : count == 2 && out_features[0] == out_features[1],
             "an activation needs gate and up: two weights of one size, or one with an even "
             "out_features; got ",
             shape_text(out_features));
  }
  const Shape result_shape = with_tail(x.sizes(), 1, {gating ? rows / 2 : rows});
  return {x,
          std::move(weights),
          biases,
          check_norm(with, if_given(norm_weight), "norm_weight", in_features, eps, "eps", offset),
          gating,
          check_residual(with, residual, residual_scale, result_shape),
          with.dtype,
          parse_activations(activations),
          result_shape};
}

struct FusedMoeFfnCall : MoeFfnCall {
  ResidualCall residual;
  const OptionalTensor& shared;         // (tokens, hidden)
  const OptionalTensor& shared_weight;  // (tokens,)
};

template <class Layout>
FusedMoeFfnCall check_fused_moe_ffn(
    const Tensor& x, const Tensor& expert_ids, const Tensor& router_weights, const Tensor& gate,
    const Tensor& gate_scales, const Text& gate_format, const OptionalTensor& up,
    const OptionalTensor& up_scales, const OptionalText& up_format, const Tensor& down,
    const Tensor& down_scales, const Text& down_format, const OptionalTensor& gate_up_bias,
    const OptionalTensor& down_bias, int64_t intermediate, const Text& activation, double alpha,
    double limit, const OptionalText& activations, const OptionalTensor& residual,
    double residual_scale, const OptionalTensor& shared, const OptionalTensor& shared_weight) {
  const MoeFfnCall ffn =
      check_moe_ffn<Layout>(x, expert_ids, router_weights, gate, gate_scales, gate_format, up,
                            up_scales, up_format, down, down_scales, down_format, gate_up_bias,
                            down_bias, intermediate, activation, alpha, limit, activations);
  const Companions with(x, "x", "the device of x");
  if (shared) with.check(*shared, "shared", x.sizes(), "(tokens, hidden)");
  if (shared_weight) {
    TQ_CHECK(shared, "shared_weight needs shared, got None");
    with.check_device(shared_weight, "shared_weight");
    TQ_CHECK(shared_weight->scalar_type() == ScalarType::Float,
             "shared_weight must be float32, got ", shared_weight->scalar_type());
    check_shape(*shared_weight, "shared_weight", {x.size(0)}, "(tokens,)");
  }
  return {ffn, check_residual(with, residual, residual_scale, x.sizes()), shared, shared_weight};
}

}  // namespace tq
