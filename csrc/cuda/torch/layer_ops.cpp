// The CUDA bindings of the ops between a layer's products.
#include "common/layer_calls.h"
#include "common/recurrent_calls.h"
#include "cuda/layer/ops.h"
#include "cuda/torch/binding.h"
#include "cuda/torch/cache.h"

namespace tq::cuda::layer {
namespace {

using attention::cache_of, attention::step;

Norm norm_of(Workspace& space, const NormCall& call) {
  return {call.weight ? space.dense(*call.weight) : nullptr, call.eps, call.offset};
}

Tensor result_if(const Workspace& space, bool is_wanted, const Shape& shape, ScalarType type) {
  return space.result(is_wanted ? shape : Shape{0}, type);
}

std::tuple<Tensor, Tensor> run_add_norm(const AddNormCall& call) {
  Workspace space(call.x);
  const Shape shape = with_tail(call.x.sizes(), 0, {});
  const Tensor sum = result_if(space, bool(call.update), shape, call.x.scalar_type()),
               normed = result_if(space, call.norm.weight, shape, call.x.scalar_type());
  add_norm(space.queue(), {.x = space.dense(call.x),
                           .dtype = call.dtype,
                           .tokens = leading_count(shape, 1),
                           .size = int(shape.back()),
                           .update = space.dense(call.update),
                           .update_norm = norm_of(space, call.update_norm),
                           .scale = call.scale,
                           .norm = norm_of(space, call.norm),
                           .sum = write(sum),
                           .normed = write(normed)});
  return {sum, normed};
}

// t: (tokens, size) or (tokens, heads, size)
Strided strided(Workspace& space, const Tensor& given) {
  const Tensor t = space.dense_rows(given);
  const int64_t size = t.element_size();
  return {read(t), step(t, 0) / size, t.dim() > 2 ? step(t, 1) / size : 0};
}

// Makes a result (tokens, heads, dim), and sends these heads there.
Tensor result_for(Workspace& space, const RopeCall& call, Heads& which, int heads, int dim) {
  const Tensor t = space.result({call.qkv.size(0), heads, dim}, call.qkv.scalar_type());
  which.target = {write(t), float_format(call.dtype).id, dim, step(t, 0), step(t, 1), 0};
  return t;
}

// With no targets yet.
Rope rope_of(Workspace& space, const RopeCall& call) {
  const int64_t tokens = call.qkv.size(0);
  TQ_CHECK(tokens <= kMaxLayerSize / call.heads, "on CUDA qkv may have up to ", kMaxLayerSize,
           " query heads in all, got ", tokens, " tokens of ", call.heads);
  return {.qkv = strided(space, call.qkv),
          .cos = strided(space, call.cos),
          .sin = strided(space, call.sin),
          .dtype = call.dtype,
          .tokens = int(tokens),
          .heads = call.heads,
          .kv_heads = call.kv_heads,
          .head_dim = call.head_dim,
          .rotated = int(call.cos.size(1)),
          .queries = {norm_of(space, call.query_norm)},
          .keys = {norm_of(space, call.key_norm)}};
}

std::tuple<Tensor, Tensor, Tensor> run_rope(const RopeCall& call) {
  Workspace space(call.qkv);
  Rope p = rope_of(space, call);
  const std::tuple results{result_for(space, call, p.queries, p.heads, p.head_dim),
                           result_for(space, call, p.keys, p.kv_heads, p.head_dim),
                           result_for(space, call, p.values, p.kv_heads, p.head_dim)};
  rope(space.queue(), p);
  return results;
}

std::tuple<Tensor, Tensor> run_rope_write(const RopeWriteCall& call) {
  Workspace space(call.qkv);
  Rope p = rope_of(space, call);
  const Tensor query = result_for(space, call, p.queries, p.heads, call.keys.dim),
               offsets =
                   result_if(space, call.with_offsets, {p.tokens, p.heads}, ScalarType::Float);
  attention::unshare(call.keys), attention::unshare(call.values);
  p.keys.target = cache_of(space, call.keys);
  p.values.target = cache_of(space, call.values);
  p.queries.rotation = p.keys.rotation = call.key_rotation;
  p.values.rotation = call.value_rotation;
  p.slots = indices_of(call.slots);
  p.page_size = call.keys.tensor.size(2);
  p.pages = call.keys.tensor.size(0);
  if (call.balance) p.balance = strided(space, *call.balance);
  if (call.with_offsets) p.logit_offsets = write<float>(offsets);
  rope(space.queue(), p);
  return {query, offsets};
}

// x (tokens, size), in FP32, times the transpose of a weight, by torch's matmul. Autocast leaves
// its form with `out` alone.
Tensor logits_of(const Workspace& space, const Tensor& x, const Tensor& weight) {
  namespace stable = torch::stable;
  const Tensor logits = space.result({x.size(0), weight.size(0)}, ScalarType::Float),
               columns = stable::transpose(stable::to(weight, ScalarType::Float), 0, 1);
  StableIValue stack[] = {stable::detail::from(x), stable::detail::from(columns),
                          stable::detail::from(logits)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "out", stack, TORCH_ABI_VERSION));
  return stable::detail::to<Tensor>(stack[0]);
}

Gate gate_of(Workspace& space, const Tensor& t) {
  return {space.dense(t), parse_dtype(t.scalar_type(), "a gate")};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> run_route(const RouteCall& call) {
  Workspace space(call.x);
  const int64_t tokens = call.x.size(0);
  const int size = call.x.size(1);
  const Tensor normed = space.result({tokens, size}, call.x.scalar_type()),
               ids = space.result({tokens, call.top_k}, ScalarType::Int),
               weights = space.result({tokens, call.top_k}, ScalarType::Float),
               shared = result_if(space, bool(call.shared_gate), {tokens}, ScalarType::Float);
  const Choice choice{tokens,
                      int(call.router_weight.size(0)),
                      call.top_k,
                      call.normalize,
                      write<int32_t>(ids),
                      write<float>(weights),
                      call.shared_gate ? write<float>(shared) : nullptr};
  const void* x = space.dense(call.x);
  const Norm norm = norm_of(space, call.norm);
  if (routes_in_one_launch(choice)) {
    route(space.queue(), space,
          {x, call.dtype, size, norm, gate_of(space, call.router_weight),
           call.shared_gate ? gate_of(space, *call.shared_gate) : Gate{}, write(normed), choice});
  } else {
    add_norm(space.queue(), {.x = x,
                             .dtype = call.dtype,
                             .tokens = tokens,
                             .size = size,
                             .norm = norm,
                             .normed = write(normed)});
    const Tensor wide = torch::stable::to(normed, ScalarType::Float),
                 logits = logits_of(space, wide, call.router_weight),
                 shared_logits =
                     call.shared_gate ? logits_of(space, wide, *call.shared_gate) : shared;
    choose(space.queue(), choice, read<float>(logits), read<float>(shared_logits));
  }
  return {normed, ids, weights, shared};
}

template <class Call, auto Run>
Tensor run_recurrent(const Call& call) {
  Workspace space(call.state);
  const Tensor y = space.result(call.result_shape(), call.result_type());
  Run(space.queue(), call.problem(space, y));
  return y;
}

}  // namespace

TQ_CUDA_KERNELS(m) {
  m.impl("add_norm", kBoxed<check_add_norm, run_add_norm>);
  m.impl("rope", kBoxed<check_rope, run_rope>);
  m.impl("rope_write", kBoxed<check_rope_write, run_rope_write>);
  m.impl("route", kBoxed<check_route, run_route>);
  m.impl("causal_conv", kBoxed<check_causal_conv, run_recurrent<CausalConvCall, causal_conv>>);
  m.impl("gated_delta", kBoxed<check_gated_delta, run_recurrent<GatedDeltaCall, gated_delta>>);
}

}  // namespace tq::cuda::layer
