// The CPU bindings of attention and paged_attention: they check, allocate and call the driver.
#include <torch/csrc/stable/library.h>

#include <numeric>

#include "cpu/attention/attention.h"
#include "cpu/attention/binding.h"

namespace tq::cpu::attention {
namespace {

Cache cache_of(const Stored& stored) {
  const Tensor& t = stored.tensor;
  check_cpu(t, stored.name);
  return {bytes_of(t),       &stored.format, stored.dim, byte_stride(t, 0),
          byte_stride(t, 2), t.size(2),      nullptr};
}

// What the two ops share. query: (*, query heads, ..., head_dim).
class Call {
 public:
  Call(const Tensor& query, const Stored& key, const Stored& value,
       const std::optional<Tensor>& sinks, double scale, double softcap, Causal causal,
       int64_t window)
      : query(query) {
    check_cpu(query, "query");
    check_query(query, key, value, sinks);
    check_logit_options(scale, softcap, causal, window);
    this->query = with_dense_rows(query);
    if (sinks) read_sinks(*sinks);
    problem = {.query_heads = query.size(1),
               .kv_heads = key.tensor.size(1),
               .dtype = parse_dtype(query.scalar_type(), "query"),
               .keys = cache_of(key),
               .values = cache_of(value),
               .key_head_stride = byte_stride(key.tensor, 1),
               .value_head_stride = byte_stride(value.tensor, 1),
               .logits = {static_cast<float>(scale), static_cast<float>(softcap)},
               .causal = causal != Causal::none,
               .window = window,
               .sinks = sinks ? sinks_.data() : nullptr};
  }

  std::tuple<Tensor, Tensor> run(std::span<const Sequence> sequences,
                                 const std::optional<Tensor>& logit_offsets) {
    if (logit_offsets) {
      check_cpu(*logit_offsets, "logit_offsets");
      check_logit_offsets(*logit_offsets, query);
    }
    const DenseBias offsets(logit_offsets);
    problem.logit_offsets = static_cast<const float*>(offsets.data());
    const ShapeView shape = query.sizes();
    const Tensor output = allocate(with_tail(shape, 1, {problem.values.dim}), query.scalar_type());
    const Tensor logsumexp = allocate(with_tail(shape, 1, {}), ScalarType::Float);
    problem.sequences = sequences;
    problem.output = static_cast<uint8_t*>(output.mutable_data_ptr());
    problem.logsumexp = static_cast<float*>(logsumexp.mutable_data_ptr());
    attend(active_kernels(), torch_machine().threads, problem);
    return {output, logsumexp};
  }

  Tensor query;
  Problem problem;

 private:
  void read_sinks(const Tensor& sinks) {
    check_cpu(sinks, "sinks");
    const KvFormat& format = float_format(parse_dtype(sinks.scalar_type(), "sinks"));
    const Tensor dense = as_contiguous(sinks);
    sinks_.resize(dense.numel() + kKvBlock);
    active_kernels().read_row(format.id, bytes_of(dense), dense.numel(), sinks_.data());
  }

  std::vector<float> sinks_;
};

// The sequences of a paged call, without their pages.
std::vector<Sequence> read_sequences(const Tensor& query, const Tensor& query_starts,
                                     const Tensor& key_lengths, int64_t capacity) {
  const Indices start_of(query_starts), length_of(key_lengths);
  const int64_t count = key_lengths.size(0), tokens = query.size(0);
  std::vector<Sequence> sequences(count);
  int64_t start = start_of(0);
  TQ_CHECK(start == 0, "query_starts must begin with 0, got ", start);
  for (int64_t n = 0; n < count; ++n) {
    const int64_t end = start_of(n + 1), length = length_of(n);
    TQ_CHECK(end >= start && end <= tokens, "query_starts must rise from 0 to query's ", tokens,
             " tokens, got ", end, " after ", start);
    TQ_CHECK(length >= end - start && length <= capacity, "key_lengths[", n, "] must be from its ",
             end - start, " queries to the ", capacity,
             " positions of a row of block_table and of any key_mask, got ", length);
    sequences[n] = {.queries = end - start,
                    .keys = length,
                    .first_position = length - (end - start),
                    .query = bytes_of(query) + start * byte_stride(query, 0),
                    .first_output = start * query.size(1)};
    start = end;
  }
  TQ_CHECK(start == tokens, "query_starts must end with query's ", tokens, " tokens, got ", start);
  return sequences;
}

// A checked copy of the entries of `block_table` that the sequences see, which then point into it.
std::vector<int64_t> read_pages(const Tensor& block_table, const Tensor& pool, int64_t window,
                                std::span<Sequence> sequences) {
  const Indices page_of(block_table);
  const int64_t page_size = pool.size(2), pool_pages = pool.size(0);
  int64_t count = 0;
  for (const Sequence& sequence : sequences) count += ceil_div(sequence.keys, page_size);
  std::vector<int64_t> table(count);
  int64_t* pages = table.data();
  for (size_t n = 0; n < sequences.size(); ++n) {
    const KeyRange seen = visible_keys(sequences[n], true, window);
    for (int64_t i = seen.first / page_size; i * page_size < seen.end; ++i) {
      pages[i] = page_of(n, i);
      TQ_CHECK(pages[i] >= 0 && pages[i] < pool_pages, "block_table[", n, ", ", i,
               "] must name one of the pool's ", pool_pages, " blocks, got ", pages[i]);
    }
    sequences[n].pages = pages;
    pages += ceil_div(sequences[n].keys, page_size);
  }
  return table;
}

std::tuple<Tensor, Tensor> paged_attention_op(const Tensor& query, const Tensor& key_pool,
                                              const Tensor& value_pool, const Text& key_format,
                                              const Text& value_format, const Tensor& block_table,
                                              const Tensor& query_starts, const Tensor& key_lengths,
                                              const std::optional<Tensor>& sinks, double scale,
                                              double softcap, int64_t window,
                                              const std::optional<Tensor>& key_mask,
                                              const std::optional<Tensor>& logit_offsets) {
  const auto [keys, values] = check_pools(query, key_pool, value_pool, key_format, value_format);
  Call call(query, keys, values, sinks, scale, softcap, Causal::lower_right, window);
  call.problem.query_strides = {byte_stride(call.query, 1), byte_stride(call.query, 0)};
  call.problem.output_strides = {1, query.size(1)};

  check_cpu(block_table, "block_table");
  check_cpu(query_starts, "query_starts");
  check_cpu(key_lengths, "key_lengths");
  if (key_mask) check_cpu(*key_mask, "key_mask");
  check_paging(key_pool, block_table, query_starts, key_lengths, key_mask);
  const int64_t capacity = paged_capacity(key_pool, block_table, key_mask);
  std::vector<Sequence> sequences = read_sequences(call.query, query_starts, key_lengths, capacity);
  const std::vector<int64_t> pages = read_pages(block_table, key_pool, window, sequences);
  if (key_mask) {
    call.problem.logits.mask_is_boolean = true;
    call.problem.logits.mask_stride = key_mask->stride(1);
    for (size_t n = 0; n < sequences.size(); ++n) {
      sequences[n].mask = bytes_of(*key_mask) + n * key_mask->stride(0);
    }
  }
  return call.run(sequences, logit_offsets);
}

}  // namespace

std::tuple<Tensor, Tensor> attention_op(const Tensor& query, const Tensor& key, const Tensor& value,
                                        const Text& key_format, const Text& value_format,
                                        const std::optional<Tensor>& mask,
                                        const std::optional<Tensor>& sinks, double scale,
                                        double softcap, const Text& causal_name, int64_t window,
                                        const std::optional<Tensor>& logit_offsets) {
  const auto [keys, values] = check_dense_caches(query, key, value, key_format, value_format);
  const Causal causal = parse_causal(causal_name);
  Call call(query, keys, values, sinks, scale, softcap, causal, window);
  const int64_t batch = query.size(0), heads = query.size(1), queries = query.size(2);
  const int64_t length = key.size(2);

  Problem& problem = call.problem;
  problem.query_strides = {byte_stride(call.query, 1), byte_stride(call.query, 2)};
  problem.output_strides = {queries, 1};
  int64_t mask_batch_stride = 0;
  if (mask) {
    check_cpu(*mask, "mask");
    check_mask(*mask, {batch, heads, queries, length});
    const std::array<int64_t, 4> strides = mask_strides(*mask);
    mask_batch_stride = strides[0];
    problem.mask_strides = {strides[1], strides[2]};
    problem.logits.mask_stride = strides[3];
    problem.logits.mask_is_boolean = mask->scalar_type() == ScalarType::Bool;
    if (!problem.logits.mask_is_boolean) {
      problem.logits.mask_dtype = parse_dtype(mask->scalar_type(), "mask");
    }
  }

  std::vector<int64_t> pages(query.numel() ? batch : 0);
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<Sequence> sequences;
  sequences.reserve(pages.size());
  for (const int64_t& b : pages) {
    sequences.push_back({.queries = queries,
                         .keys = length,
                         .first_position = causal == Causal::lower_right ? length - queries : 0,
                         .pages = &b,
                         .query = bytes_of(call.query) + b * byte_stride(call.query, 0),
                         .mask = mask ? bytes_of(*mask) + b * mask_batch_stride : nullptr,
                         .first_output = b * heads * queries});
  }
  return call.run(sequences, logit_offsets);
}

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("attention", TORCH_BOX(&attention_op));
  m.impl("paged_attention", TORCH_BOX(&paged_attention_op));
}

}  // namespace tq::cpu::attention
