// The CUDA bindings of moe_matmul and moe_ffn.
#include "common/moe_checks.h"
#include "cuda/moe/ops.h"
#include "cuda/torch/binding.h"

namespace tq::cuda {
namespace {

WeightShape check_stack(const char* name, const Tensor& packed, const Tensor& scales,
                        const Text& format, int64_t out_features, int64_t in_features) {
  return checked_stack(name, packed, kMatrixDims, out_features, in_features, [&] {
    TQ_CHECK(packed.size(0) <= kMaxExperts, "on CUDA a stack may have up to ", kMaxExperts,
             " experts, got ", packed.size(0));
    return check_weight(packed, scales, format, out_features, in_features);
  });
}

ExpertChoices choices_of(Call& call, const Tensor& expert_ids) {
  TQ_CHECK(expert_ids.numel() <= kMaxTokens / 2, "on CUDA expert_ids may have up to ",
           kMaxTokens / 2, " entries, got ", expert_ids.numel());
  return {call.flat_indices(expert_ids), expert_ids.size(0), int(expert_ids.size(1))};
}

Tensor moe_matmul_op(const Tensor& x, const Tensor& expert_ids, const Tensor& packed,
                     const Tensor& scales, const Text& format, int64_t out_features,
                     int64_t in_features, const OptionalText& activations) {
  const WeightShape shape =
      check_stack("weight", packed, scales, format, out_features, in_features);
  const DType dtype = check_moe_matmul(x, expert_ids, packed, in_features);
  const bool int8 = wants_int8(activations, false);

  Call call(packed);
  const Tensor y = call.result(with_tail(expert_ids.sizes(), 0, {out_features}), x.scalar_type());
  moe_matmul(call.queue(), call,
             {.choices = choices_of(call, expert_ids),
              .weight = call.weight(shape, packed, scales),
              .x = call.dense(x),
              .x_per_choice = x.dim() == 3,
              .y = write(y),
              .dtype = dtype,
              .int8 = int8});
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
  const int64_t hidden = x.size(1);
  const WeightShape gate_shape = check_stack("gate", gate, gate_scales, gate_format,
                                             up ? intermediate : 2 * intermediate, hidden);
  const WeightShape up_shape =
      up ? check_stack("up", *up, *up_scales, *up_format, intermediate, hidden) : gate_shape;
  const WeightShape down_shape =
      check_stack("down", down, down_scales, down_format, hidden, intermediate);
  check_moe_ffn(x, expert_ids, router_weights, gate, up, down, gate_up_bias, down_bias,
                intermediate);

  Call call(gate);
  const Tensor y = call.result({x.size(0), hidden}, x.scalar_type());
  MoeFfn op{.choices = choices_of(call, expert_ids),
            .router_weights = {call.dense(router_weights)},
            .gate = call.weight(gate_shape, gate, gate_scales),
            .down = call.weight(down_shape, down, down_scales),
            .gate_up_bias = call.dense(gate_up_bias),
            .down_bias = call.dense(down_bias),
            .gating = parse_gating(activation, alpha, limit),
            .x = call.dense(x),
            .y = write(y),
            .dtype = dtype,
            .int8 = wants_int8(activations, false)};
  if (up) op.up = call.weight(up_shape, *up, *up_scales);
  if (router_weights.scalar_type() != ScalarType::Double)
    op.router_weights.dtype = parse_dtype(router_weights.scalar_type(), "router_weights");
  moe_ffn(call.queue(), call, op);
  return y;
}

}  // namespace

TQ_CUDA_KERNELS(m) {
  m.impl("moe_matmul", TORCH_BOX(&moe_matmul_op));
  m.impl("moe_ffn", TORCH_BOX(&moe_ffn_op));
}

}  // namespace tq::cuda
