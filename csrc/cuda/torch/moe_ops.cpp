// The CUDA bindings of moe_matmul, moe_ffn and fused_moe_ffn.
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
}

}  // namespace tq::cuda
