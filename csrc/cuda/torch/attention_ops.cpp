// The CUDA bindings of attention and its backward pass, paged_attention, and the ops around a KV
// cache.
#include "common/attention_calls.h"
#include "common/kv_calls.h"
#include "cuda/torch/cache.h"

namespace tq::cuda::attention {
namespace {

// With no `paging`, the call is dense. `keys` and `sequences` are as Problem has them.
Problem problem_of(Workspace& space, const AttentionCall& call, int64_t sequences, int64_t keys,
                   const Paging& paging) {
  const int64_t rows = leading_count(call.query.sizes(), 1);
  TQ_CHECK(rows <= kMaxPositions, "on CUDA query may have up to ", kMaxPositions, " rows, got ",
           rows);
  const Tensor query = space.dense_rows(call.query);
  const bool is_paged = bool(paging.query_starts);
  const int64_t query_dim = is_paged ? 0 : 2;
  const MaskView& mask = call.mask;
  return {.query = read(query),
          .query_strides = {is_paged ? 0 : step(query, 0), step(query, 1), step(query, query_dim)},
          .dtype = call.dtype,
          .sequences = int(sequences),
          .query_heads = int(query.size(1)),
          .kv_heads = int(call.key.tensor.size(1)),
          .queries = int(query.size(query_dim)),
          .keys = int(keys),
          .key = cache_of(space, call.key),
          .value = cache_of(space, call.value),
          .paging = paging,
          .mask = {mask.data(),
                   {mask.strides[0], mask.strides[1], mask.strides[2]},
                   mask.strides[3],
                   mask.is_boolean,
                   mask.dtype},
          .sinks = space.dense(call.sinks),
          .sink_dtype = call.sink_dtype,
          .scale = call.scale,
          .softcap = call.softcap,
          .causal = call.causal != Causal::none,
          .queries_are_last = call.causal == Causal::lower_right,
          .window = int(std::min(call.window, kMaxPositions)),
          .logit_offsets = static_cast<const float*>(space.dense(call.logit_offsets)),
          .output_rotation = call.output_rotation,
          .scratch_budget = space.budget()};
}

std::tuple<Tensor, Tensor> run(const AttentionCall& call, int64_t sequences, int64_t keys,
                               const Paging& paging) {
  Workspace space(call.query);
  Problem problem = problem_of(space, call, sequences, keys, paging);
  const Tensor output = space.result(call.output_shape(), call.query.scalar_type());
  const Tensor logsumexp = space.result(call.logsumexp_shape(), ScalarType::Float);
  problem.output = write(output), problem.logsumexp = write<float>(logsumexp);
  attend(space.queue(), space, problem);
  return {output, logsumexp};
}

// Only CUDA has this op, so it checks for itself. It gives the rows' deltas, the gradient of the
// query and, if `with_keys`, those of keys and values; or nothing, if no kernel fits.
std::vector<Tensor> backward(const Tensor& grad, const Tensor& grad_logsumexp, const Tensor& output,
                             const Tensor& logsumexp, const Tensor& query, const Tensor& key,
                             const Tensor& value, const OptionalTensor& mask, const Text& format,
                             double scale, double softcap, const Text& causal, int64_t window,
                             bool with_keys) {
  const OptionalTensor none;
  const AttentionCall call = check_attention(query, key, value, format, format, mask, none, scale,
                                             softcap, causal, window, none);
  TQ_CHECK(call.dtype != DType::f32 && call.key.format.id == float_format(call.dtype).id &&
               call.mask.is_boolean,
           "query, key and value must have one 16-bit type, and a mask must be boolean");
  const auto check = [&](const Tensor& t, const char* name, ScalarType type, const Shape& shape) {
    SameDevice(query, kQueryDevice)(t, name);
    TQ_CHECK(t.scalar_type() == type, name, " must be ", type, ", got ", t.scalar_type());
    check_shape(t, name, shape, "that of attention's result");
  };
  for (const Tensor* t : {&grad, &output})
    check(*t, "grad or output", query.scalar_type(), call.output_shape());
  for (const Tensor* t : {&grad_logsumexp, &logsumexp})
    check(*t, "logsumexp or its gradient", ScalarType::Float, call.logsumexp_shape());

  Workspace space(query);
  Problem problem = problem_of(space, call, query.size(0), key.size(2), {});
  problem.output = const_cast<void*>(space.dense(output));
  problem.logsumexp = static_cast<float*>(const_cast<void*>(space.dense(logsumexp)));
  Gradients gradients{space.dense(grad), static_cast<const float*>(space.dense(grad_logsumexp))};
  if (uintptr_t(gradients.of_output) % kAlignment || !has_backward(space.queue().device, problem))
    return {};
  std::vector<Tensor> results;
  const auto like = [&](const Tensor& t) {
    return write(results.emplace_back(space.result(with_tail(t.sizes(), 0, {}), t.scalar_type())));
  };
  gradients.deltas = reinterpret_cast<float*>(like(logsumexp));
  gradients.query = like(query);
  if (with_keys) gradients.key = like(key), gradients.value = like(value);
  attend_backward(space.queue(), problem, gradients);
  return results;
}

std::tuple<Tensor, Tensor> run_attention(const AttentionCall& call) {
  return run(call, call.query.size(0), call.key.tensor.size(2), {});
}

std::tuple<Tensor, Tensor> run_paged_attention(const PagedAttentionCall& call) {
  const int64_t sequences = call.block_table.size(0);
  TQ_CHECK(sequences < kMaxPositions, "on CUDA block_table may have up to ", kMaxPositions - 1,
           " sequences, got ", sequences);
  const Tensor& pool = call.key.tensor;
  return run(call, sequences, call.capacity,
             {indices_of(call.block_table), indices_of(call.query_starts),
              indices_of(call.key_lengths), int(pool.size(2)), pool.size(0)});
}

StridedRows strided(Workspace& space, const KvRows& rows) {
  const Tensor t = space.dense_rows(rows.tensor);
  StridedRows result{const_cast<uint8_t*>(read(t)), rows.format.id, rows.dim};
  for (int64_t i = 0; i + 1 < t.dim(); ++i) result.add_axis(t.size(i), byte_stride(t, i));
  return result;
}

void run_kv_write(const KvWriteCall& call) {
  Workspace space(call.cache.tensor);
  unshare(call.cache);
  write_rows(space.queue(), strided(space, call.rows), strided(space, call.cache));
}

void run_kv_write_slots(const KvWriteSlotsCall& call) {
  const Tensor& pool = call.cache.tensor;
  Workspace space(pool);
  unshare(call.cache);
  write_slots(space.queue(), strided(space, call.rows), pool.size(1), indices_of(call.slots),
              cache_of(space, call.cache), pool.size(2), pool.size(0));
}

Tensor run_kv_read(const KvReadCall& call) {
  Workspace space(call.source.tensor);
  const Tensor out = space.result(call.result_shape(), call.type);
  read_rows(space.queue(), strided(space, call.source), call.dtype, write(out));
  return out;
}

Tensor run_hadamard(const KvReadCall& call) {
  Workspace space(call.source.tensor);
  const Tensor out = space.result(call.result_shape(), call.type);
  hadamard(space.queue(), strided(space, call.source), call.block, write(out));
  return out;
}

}  // namespace

TQ_CUDA_KERNELS(m) {
  m.impl("attention", kBoxed<check_attention, run_attention>);
  m.impl("_fused_attention_backward", TORCH_BOX(&backward));
  m.impl("paged_attention", kBoxed<check_paged_attention, run_paged_attention>);
  m.impl("kv_write", kBoxed<check_kv_write, run_kv_write>);
  m.impl("kv_write_slots", kBoxed<check_kv_write_slots, run_kv_write_slots>);
  m.impl("kv_read", kBoxed<check_kv_read, run_kv_read>);
  m.impl("hadamard", kBoxed<check_hadamard, run_hadamard>);
}

}  // namespace tq::cuda::attention
