// The CUDA bindings of the ops on packed weights: they allocate and queue.
#include "common/fused_calls.h"
#include "common/weight_calls.h"
#include "cuda/linear/ops.h"
#include "cuda/torch/binding.h"

namespace tq::cuda {
namespace {

Tensor run_pack(const PackCall& call) {
  Workspace space(call.data);
  const Tensor packed = space.result(call.result_shape, ScalarType::Byte);
  pack(space.queue(), {call.format, call.matrices, int(call.rows), int(call.columns)},
       static_cast<const uint8_t*>(space.dense(call.data)), write(packed));
  return packed;
}

Tensor run_unpack(const UnpackCall& call) {
  const Workspace space(call.weight.packed);
  const Tensor data = space.result(call.result_shape, ScalarType::Byte);
  unpack(space.queue(), shape_of(call.weight), tiles_of(call.weight), write(data));
  return data;
}

Tensor run_dequantize(const DequantizeCall& call) {
  Workspace space(call.weight.packed);
  const Tensor out = space.result(call.result_shape, call.type);
  decode_rows(space.queue(), space.weight(call.weight), {},
              call.weight.matrices() * call.weight.rows, call.dtype, write(out));
  return out;
}

Tensor run_embedding(const EmbeddingCall& call) {
  Workspace space(call.ids);
  const Tensor out = space.result(call.result_shape, call.type);
  decode_rows(space.queue(), space.weight(call.weight), space.flat_indices(call.ids),
              call.ids.numel(), call.dtype, write(out));
  return out;
}

int tokens_of(const Tensor& x) {
  const int64_t tokens = leading_count(x.sizes(), 1);
  TQ_CHECK(tokens <= kMaxTokens, "x may have up to ", kMaxTokens, " rows, got ", tokens);
  return tokens;
}

Tensor run_linear(const LinearCall& call) {
  const int tokens = tokens_of(call.x);
  Workspace space(call.x);
  const Tensor y = space.result(call.result_shape, call.x.scalar_type());
  fused_linear(space.queue(), space,
               {.projections = {{space.weight(call.weight), space.dense(call.bias)}},
                .x = space.dense(call.x),
                .y = write(y),
                .tokens = tokens,
                .dtype = call.dtype,
                .int8 = call.int8.value_or(false)});
  return y;
}

Tensor run_fused_linear(const FusedLinearCall& call) {
  static_assert(kMaxFusedWeights == kMaxProjections);
  const int tokens = tokens_of(call.x);
  Workspace space(call.x);
  const Tensor y = space.result(call.result_shape, call.x.scalar_type());
  FusedLinear op{.count = int(call.weights.size()),
                 .x = space.dense(call.x),
                 .gating = call.gating,
                 .residual = {space.dense(call.residual.tensor), call.residual.scale},
                 .y = write(y),
                 .tokens = tokens,
                 .dtype = call.dtype,
                 .int8 = call.int8.value_or(false)};
  for (int i = 0; i < op.count; ++i)
    op.projections[i] = {space.weight(call.weights[i]), space.dense(call.biases[i])};
  if (call.norm.weight) op.norm = {space.dense(*call.norm.weight), call.norm.eps, call.norm.offset};
  fused_linear(space.queue(), space, op);
  return y;
}

}  // namespace

TQ_CUDA_KERNELS(m) {
  m.impl("pack", kBoxed<check_pack<Tiles>, run_pack>);
  m.impl("unpack", kBoxed<check_unpack<Tiles>, run_unpack>);
  m.impl("dequantize", kBoxed<check_dequantize<Tiles>, run_dequantize>);
  m.impl("embedding", kBoxed<check_embedding<Tiles>, run_embedding>);
  m.impl("linear", kBoxed<check_linear<Tiles>, run_linear>);
  m.impl("fused_linear", kBoxed<check_fused_linear<Tiles>, run_fused_linear>);
}

}  // namespace tq::cuda
