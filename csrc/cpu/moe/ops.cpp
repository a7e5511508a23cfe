// The CPU bindings of moe_matmul and moe_ffn.
#include <torch/csrc/stable/library.h>

#include "common/moe_checks.h"
#include "cpu/binding.h"
#include "cpu/moe/moe.h"
#include "cpu/moe/routing.h"

namespace tq::cpu {
namespace {

BoundWeight bind_stack(const char* name, const Tensor& packed, const Tensor& scales,
                       const Text& format, int64_t out_features, int64_t in_features) {
  return checked_stack(name, packed, kMatrixDims, out_features, in_features, [&] {
    return BoundWeight(packed, scales, parse_format(format), out_features, in_features);
  });
}

Experts experts_of(const Weight& weight, const OptionalText& activations) {
  return {weight, wants_int8(activations, !weight.format->is_fpx())};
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

std::vector<int32_t> read_ids(const Tensor& ids, const Tensor& packed) {
  const auto read =
      ids.scalar_type() == ScalarType::Int ? checked_ids<int32_t> : checked_ids<int64_t>;
  return read(as_contiguous(ids), packed.size(0));
}

std::vector<float> read_router_weights(const Tensor& weights) {
  const ScalarType type = weights.scalar_type();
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

Tensor moe_matmul_op(const Tensor& x, const Tensor& expert_ids, const Tensor& packed,
                     const Tensor& scales, const Text& format, int64_t out_features,
                     int64_t in_features, const OptionalText& activations) {
  const BoundWeight weight =
      bind_stack("weight", packed, scales, format, out_features, in_features);
  const DType dtype = check_moe_matmul(x, expert_ids, packed, in_features);
  const std::vector<int32_t> ids = read_ids(expert_ids, packed);
  const int64_t tokens = x.size(0), top_k = expert_ids.size(1);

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
  const DType dtype = check_ffn_sizes(x, intermediate, up, up_scales, up_format);
  const int64_t tokens = x.size(0), hidden = x.size(1);
  const BoundWeight gate_weight = bind_stack("gate", gate, gate_scales, gate_format,
                                             up ? intermediate : 2 * intermediate, hidden);
  const BoundWeight up_weight =
      up ? bind_stack("up", *up, *up_scales, *up_format, intermediate, hidden) : gate_weight;
  const BoundWeight down_weight =
      bind_stack("down", down, down_scales, down_format, hidden, intermediate);
  check_moe_ffn(x, expert_ids, router_weights, gate, up, down, gate_up_bias, down_bias,
                intermediate);

  const std::vector<int32_t> ids = read_ids(expert_ids, gate);
  const std::vector<float> weights = read_router_weights(router_weights);
  const DenseBias first_bias(gate_up_bias), second_bias(down_bias);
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
