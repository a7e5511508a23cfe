// The CUDA bindings of attention, paged_attention and the ops around a KV cache.
#include "common/attention_calls.h"
#include "cuda/attention/ops.h"
#include "cuda/torch/binding.h"

namespace tq::cuda::attention {
namespace {

// The first tensor of an op, and each of the others.
void check_beside(const Tensor& first, const char* first_name, const Tensor& t, const char* name) {
  TQ_CHECK(is_on_gpu(first) && is_on_gpu(t) && t.get_device_index() == first.get_device_index(),
           first_name, " and ", name, " must be on one device with the other tensors, got ",
           device_text(first), " and ", device_text(t));
}

// A dimension of one entry may have any stride, and must not make the rows look misaligned.
int64_t step(const Tensor& t, int64_t dim) { return t.size(dim) > 1 ? byte_stride(t, dim) : 0; }

Cache cache_of(const Tensor& t, const KvFormat& format, int dim) {
  return {read(t), format.id, dim, step(t, 0), step(t, 1), step(t, 2)};
}

// What the two ops share. query: (*, query heads, ..., head size), with dense rows.
Problem problem_of(const Tensor& query, const Stored& key, const Stored& value,
                   const std::optional<Tensor>& sinks, double scale, double softcap, Causal causal,
                   int64_t window) {
  check_beside(query, "query", key.tensor, key.name);
  check_beside(query, "query", value.tensor, value.name);
  if (sinks) check_beside(query, "query", *sinks, "sinks");
  check_query(query, key, value, sinks);
  check_logit_options(scale, softcap, causal, window);
  const int64_t rows = leading_count(query.sizes(), 1);
  TQ_CHECK(rows <= kMaxPositions, "on CUDA query may have up to ", kMaxPositions, " rows, got ",
           rows);
  return {.query = read(query),
          .dtype = parse_dtype(query.scalar_type(), "query"),
          .query_heads = int(query.size(1)),
          .kv_heads = int(key.tensor.size(1)),
          .key = cache_of(key.tensor, key.format, key.dim),
          .value = cache_of(value.tensor, value.format, value.dim),
          .sink_dtype = sinks ? parse_dtype(sinks->scalar_type(), "sinks") : DType::f32,
          .scale = float(scale),
          .softcap = float(softcap),
          .causal = causal != Causal::none,
          .queries_are_last = causal == Causal::lower_right,
          .window = int(std::min(window, kMaxPositions))};
}

std::tuple<Tensor, Tensor> run(Problem& problem, const Tensor& query,
                               const std::optional<Tensor>& sinks,
                               const std::optional<Tensor>& logit_offsets) {
  if (logit_offsets) {
    check_beside(query, "query", *logit_offsets, "logit_offsets");
    check_logit_offsets(*logit_offsets, query);
  }
  Call call(query);
  const Tensor output =
      call.result(with_tail(query.sizes(), 1, {problem.value.dim}), query.scalar_type());
  const Tensor logsumexp = call.result(with_tail(query.sizes(), 1, {}), ScalarType::Float);
  problem.sinks = call.dense(sinks);
  problem.logit_offsets = static_cast<const float*>(call.dense(logit_offsets));
  problem.output = write(output);
  problem.logsumexp = write<float>(logsumexp);
  attend(call.queue(), call, problem);
  return {output, logsumexp};
}

std::tuple<Tensor, Tensor> attention_op(Tensor query, const Tensor& key, const Tensor& value,
                                        const Text& key_format, const Text& value_format,
                                        const std::optional<Tensor>& mask,
                                        const std::optional<Tensor>& sinks, double scale,
                                        double softcap, const Text& causal, int64_t window,
                                        const std::optional<Tensor>& logit_offsets) {
  const auto [keys, values] = check_dense_caches(query, key, value, key_format, value_format);
  query = with_dense_rows(query);
  Problem problem =
      problem_of(query, keys, values, sinks, scale, softcap, parse_causal(causal), window);
  problem.query_strides = {step(query, 0), step(query, 1), step(query, 2)};
  problem.sequences = query.size(0), problem.queries = query.size(2), problem.keys = key.size(2);
  if (mask) {
    check_beside(query, "query", *mask, "mask");
    check_mask(*mask, with_tail(query.sizes(), 1, {key.size(2)}));
    const std::array<int64_t, 4> strides = mask_strides(*mask);
    const bool is_boolean = mask->scalar_type() == ScalarType::Bool;
    problem.mask = {read(*mask),
                    {strides[0], strides[1], strides[2]},
                    strides[3],
                    is_boolean,
                    is_boolean ? DType::f32 : parse_dtype(mask->scalar_type(), "mask")};
  }
  return run(problem, query, sinks, logit_offsets);
}

std::tuple<Tensor, Tensor> paged_attention_op(Tensor query, const Tensor& key_pool,
                                              const Tensor& value_pool, const Text& key_format,
                                              const Text& value_format, const Tensor& block_table,
                                              const Tensor& query_starts, const Tensor& key_lengths,
                                              const std::optional<Tensor>& sinks, double scale,
                                              double softcap, int64_t window,
                                              const std::optional<Tensor>& key_mask,
                                              const std::optional<Tensor>& logit_offsets) {
  const auto [keys, values] = check_pools(query, key_pool, value_pool, key_format, value_format);
  query = with_dense_rows(query);
  Problem problem =
      problem_of(query, keys, values, sinks, scale, softcap, Causal::lower_right, window);
  check_beside(query, "query", block_table, "block_table");
  check_beside(query, "query", query_starts, "query_starts");
  check_beside(query, "query", key_lengths, "key_lengths");
  if (key_mask) check_beside(query, "query", *key_mask, "key_mask");
  check_paging(key_pool, block_table, query_starts, key_lengths, key_mask);
  const int64_t sequences = block_table.size(0);
  TQ_CHECK(sequences < kMaxPositions && (sequences > 0 || query.size(0) == 0),
           "block_table must have from 1 to ", kMaxPositions - 1, " sequences for query's ",
           query.size(0), " tokens, got ", sequences);
  problem.query_strides = {0, step(query, 1), step(query, 0)};
  problem.sequences = sequences, problem.queries = query.size(0),
  problem.keys = paged_capacity(key_pool, block_table, key_mask);
  if (key_mask) {
    problem.mask = {read(*key_mask), {key_mask->stride(0), 0, 0}, key_mask->stride(1), true};
  }
  problem.paging = {indices_of(block_table), indices_of(query_starts), indices_of(key_lengths),
                    int(key_pool.size(2)), key_pool.size(0)};
  return run(problem, query, sinks, logit_offsets);
}

// t: (..., row), checked and with dense rows.
StridedRows rows_of(const Tensor& t, const uint8_t* data, const KvFormat& format, int dim) {
  StridedRows rows{const_cast<uint8_t*>(data), format.id, dim};
  for (int64_t i = 0; i + 1 < t.dim(); ++i) rows.add_axis(t.size(i), byte_stride(t, i));
  return rows;
}

StridedRows floats_of(const Tensor& t, int dim) {
  return rows_of(t, read(t), float_format(parse_dtype(t.scalar_type(), "rows")), dim);
}

void kv_write_op(const Tensor& cache, const Tensor& rows, const Text& format_name) {
  const KvFormat& format = parse_kv_format(format_name, "format");
  check_beside(cache, "cache", rows, "rows");
  const int dim = check_write(cache, rows, format);
  const OnDeviceOf on(cache);
  const Tensor source = with_dense_rows(rows);
  write_rows(on.queue, floats_of(source, dim), rows_of(cache, write(cache), format, dim));
}

void kv_write_slots_op(const Tensor& pool, const Tensor& rows, const Tensor& slots,
                       const Text& format_name) {
  const KvFormat& format = parse_kv_format(format_name, "format");
  check_beside(pool, "pool", rows, "rows");
  check_beside(pool, "pool", slots, "slots");
  const int dim = check_write_slots(pool, rows, slots, format);
  const OnDeviceOf on(pool);
  const Tensor source = with_dense_rows(rows);
  write(pool);  // its memory may be shared until it is asked for as mutable
  write_slots(on.queue, floats_of(source, dim), pool.size(1), indices_of(slots),
              cache_of(pool, format, dim), pool.size(2), pool.size(0));
}

Tensor kv_read_op(const Tensor& cache, const Text& format_name, ScalarType type) {
  const KvFormat& format = parse_kv_format(format_name, "format");
  const int dim = check_stored_rows(cache, "cache", format);
  const DType dtype = parse_dtype(type, "dtype");
  const Call call(cache);
  const Tensor source = with_dense_rows(cache),
               out = call.result(with_tail(cache.sizes(), 1, {dim}), type);
  read_rows(call.queue(), rows_of(source, read(source), format, dim), dtype, write(out));
  return out;
}

Tensor hadamard_op(const Tensor& x, int64_t block) {
  const int dim = check_hadamard(x, block);
  const Call call(x);
  const Tensor source = with_dense_rows(x),
               out = call.result(with_tail(x.sizes(), 0, {}), x.scalar_type());
  hadamard(call.queue(), floats_of(source, dim), block, write(out));
  return out;
}

}  // namespace

TQ_CUDA_KERNELS(m) {
  m.impl("attention", TORCH_BOX(&attention_op));
  m.impl("paged_attention", TORCH_BOX(&paged_attention_op));
  m.impl("kv_write", TORCH_BOX(&kv_write_op));
  m.impl("kv_write_slots", TORCH_BOX(&kv_write_slots_op));
  m.impl("kv_read", TORCH_BOX(&kv_read_op));
  m.impl("hadamard", TORCH_BOX(&hadamard_op));
}

}  // namespace tq::cuda::attention
