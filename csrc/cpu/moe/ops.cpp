// The CPU bindings of moe_matmul and moe_ffn.
#include "common/moe_calls.h"
#include "cpu/binding.h"
#include "cpu/moe/moe.h"
#include "cpu/moe/routing.h"

namespace tq::cpu {
namespace {

Experts experts_of(const Weight& weight, std::optional<bool> int8) {
  return {weight, takes_int8(*weight.format, int8)};
}

std::vector<int32_t> read_ids(const Tensor& ids, int64_t experts) {
  return read_indices<int32_t>(ids, kNoExpert, experts, [&](int64_t i, int64_t id) {
    fail("expert_ids must be from 0 to ", experts - 1, ", or -1 for no expert; got ", id,
         " at index (", i / ids.size(1), ", ", i % ids.size(1), ")");
  });
}

std::vector<float> read_router_weights(const MoeFfnCall& call) {
  const Tensor dense = as_contiguous(call.router_weights);
  std::vector<float> values(dense.numel());
  if (call.router_dtype) {
    active_isa().kernels.to_floats(dense.const_data_ptr(), *call.router_dtype, values.size(),
                                   values.data());
  } else {
    std::copy_n(static_cast<const double*>(dense.const_data_ptr()), values.size(), values.data());
  }
  return values;
}

Tensor run_moe_matmul(const MoeMatmulCall& call) {
  const BoundWeight weight(call.weight);
  const std::vector<int32_t> ids = read_ids(call.expert_ids, call.weight.matrices());
  const Tensor x = as_contiguous(call.x);
  const Tensor y = allocate(call.result_shape, x.scalar_type());
  moe_matmul(torch_machine(), {.choices = {ids.data(), x.size(0), call.expert_ids.size(1)},
                               .experts = experts_of(weight, call.int8),
                               .x = x.const_data_ptr(),
                               .x_per_choice = x.dim() == 3,
                               .y = y.mutable_data_ptr(),
                               .dtype = call.dtype});
  return y;
}

Tensor run_moe_ffn(const MoeFfnCall& call) {
  const BoundWeight gate(call.gate), down(call.down), up = call.up ? BoundWeight(*call.up) : gate;
  const std::vector<int32_t> ids = read_ids(call.expert_ids, call.gate.matrices());
  const std::vector<float> router_weights = read_router_weights(call);
  const DenseOptional gate_up_bias(call.gate_up_bias), down_bias(call.down_bias);
  const Tensor x = as_contiguous(call.x);
  const Tensor y = allocate({x.size(0), x.size(1)}, x.scalar_type());
  moe_ffn(torch_machine(), {.choices = {ids.data(), x.size(0), call.expert_ids.size(1)},
                            .router_weights = router_weights.data(),
                            .gate = experts_of(gate, call.int8),
                            .up = experts_of(up, call.int8),
                            .down = experts_of(down, call.int8),
                            .gate_up_bias = gate_up_bias.data(),
                            .down_bias = down_bias.data(),
                            .gating = call.gating,
                            .x = x.const_data_ptr(),
                            .y = y.mutable_data_ptr(),
                            .dtype = call.dtype});
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("moe_matmul", kBoxed<check_moe_matmul<Panels>, run_moe_matmul>);
  m.impl("moe_ffn", kBoxed<check_moe_ffn<Panels>, run_moe_ffn>);
}

}  // namespace tq::cpu
