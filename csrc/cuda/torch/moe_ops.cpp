// The CUDA bindings of the MoE ops, and of the backward product, which may be routed as they are.
#include "common/fused_calls.h"
#include "cuda/moe/ops.h"
#include "cuda/torch/binding.h"

namespace tq::cuda {
namespace {

ExpertChoices choices_of(Workspace& space, const Tensor& expert_ids, int64_t experts) {
  TQ_CHECK(experts <= kMaxExperts, "on CUDA a stack may have up to ", kMaxExperts, " experts, got ",
           experts);
  TQ_CHECK(expert_ids.numel() <= kMaxTokens / 2, "on CUDA expert_ids may have up to ",
           kMaxTokens / 2, " entries, got ", expert_ids.numel());
  return {space.flat_indices(expert_ids), expert_ids.size(0), int(expert_ids.size(1))};
}

Tensor run_moe_matmul(const MoeMatmulCall& call) {
  Workspace space(call.x);
  const ExpertChoices choices = choices_of(space, call.expert_ids, call.weight.matrices());
  const Tensor y = space.result(call.result_shape, call.x.scalar_type());
  moe_matmul(space.queue(), space,
             {.choices = choices,
              .weight = space.weight(call.weight),
              .x = space.dense(call.x),
              .x_per_choice = call.x.dim() == 3,
              .y = write(y),
              .dtype = call.dtype,
              .int8 = call.int8.value_or(false)});
  return y;
}

// Only CUDA has this op, so it checks for itself. grad: (tokens, rows), or (tokens, top_k, rows).
Tensor backward_product(const Tensor& grad, const OptionalTensor& expert_ids, const Tensor& packed,
                        const Tensor& scales, const Text& format, int64_t rows, int64_t columns) {
  const SameDevice check_device(packed, kWeightDevice);
  check_device(grad, "grad");
  check_device(expert_ids, "expert_ids");
  const PackedWeight weight =
      check_weight<Tiles>(packed, scales, parse_format(format), rows, columns);
  TQ_CHECK(grad.dim() == 2 + bool(expert_ids) && grad.sizes().back() == rows &&
               weight.stack.size() == bool(expert_ids) && grad.size(0) <= kMaxTokens &&
               (!expert_ids || expert_ids->sizes().equals(with_tail(grad.sizes(), 1, {}))),
           "grad must have the shape of the product's result, got ", shape_text(grad.sizes()));
  if (expert_ids) check_index_dtype(*expert_ids, "expert_ids");
  Workspace space(grad);
  const Tensor y = space.result(with_tail(grad.sizes(), 1, {columns}), grad.scalar_type());
  moe_matmul(space.queue(), space,
             {.choices = expert_ids ? choices_of(space, *expert_ids, weight.matrices())
                                    : ExpertChoices{{}, grad.size(0), 1},
              .weight = space.weight(weight),
              .x = space.dense(grad),
              .x_per_choice = true,
              .y = write(y),
              .dtype = parse_dtype(grad.scalar_type(), "grad"),
              .int8 = true,
              .is_backward = true});
  return y;
}

Tensor run_fused_moe_ffn(const FusedMoeFfnCall& call) {
  Workspace space(call.x);
  const ExpertChoices choices = choices_of(space, call.expert_ids, call.gate.matrices());
  const Tensor y = space.result({call.x.size(0), call.x.size(1)}, call.x.scalar_type());
  moe_ffn(space.queue(), space,
          {.choices = choices,
           .router_weights = {space.dense(call.router_weights), call.router_dtype},
           .gate = space.weight(call.gate),
           .up = call.up ? std::optional(space.weight(*call.up)) : std::nullopt,
           .down = space.weight(call.down),
           .gate_up_bias = space.dense(call.gate_up_bias),
           .down_bias = space.dense(call.down_bias),
           .gating = call.gating,
           .x = space.dense(call.x),
           .y = write(y),
           .dtype = call.dtype,
           .int8 = call.int8.value_or(false),
           .shared = {space.dense(call.shared),
                      static_cast<const float*>(space.dense(call.shared_weight))},
           .residual = {space.dense(call.residual.tensor), call.residual.scale}});
  return y;
}

Tensor run_moe_ffn(const MoeFfnCall& call) {
  const OptionalTensor none;
  return run_fused_moe_ffn({call, {none, 1}, none, none});
}

}  // namespace

TQ_CUDA_KERNELS(m) {
  m.impl("moe_matmul", kBoxed<check_moe_matmul<Tiles>, run_moe_matmul>);
  m.impl("moe_ffn", kBoxed<check_moe_ffn<Tiles>, run_moe_ffn>);
  m.impl("fused_moe_ffn", kBoxed<check_fused_moe_ffn<Tiles>, run_fused_moe_ffn>);
  m.impl("_backward_product", TORCH_BOX(&backward_product));
}

}  // namespace tq::cuda
