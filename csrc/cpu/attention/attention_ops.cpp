// The CPU bindings of attention and paged_attention: they allocate and call the driver.
#include <numeric>

#include "cpu/attention/attention.h"
#include "cpu/attention/binding.h"

namespace tq::cpu::attention {
namespace {

// `t` is the tensor of `rows`, or a copy, with dense rows.
Cache cache_of(const Tensor& t, const KvRows& rows) {
  return {bytes_of(t),       &rows.format, rows.dim, byte_stride(t, 0),
          byte_stride(t, 2), t.size(2),    nullptr};
}

const uint8_t* mask_of(const MaskView& mask, int64_t sequence) {
  return mask.tensor ? mask.data() + sequence * mask.strides[0] : nullptr;
}

std::vector<float> read_sinks(const AttentionCall& call) {
  if (!call.sinks) return {};
  const Tensor dense = as_contiguous(*call.sinks);
  std::vector<float> sinks(dense.numel() + kKvBlock);
  active_kernels().read_row(float_format(call.sink_dtype).id, bytes_of(dense), dense.numel(),
                            sinks.data());
  return sinks;
}

std::tuple<Tensor, Tensor> run(const AttentionCall& call, std::span<const Sequence> sequences,
                               Strides query_strides, Strides output_strides) {
  const Tensor key = with_dense_rows(call.key.tensor), value = with_dense_rows(call.value.tensor);
  const std::vector<float> sinks = read_sinks(call);
  const MaskView& mask = call.mask;
  const DenseOptional offsets(call.logit_offsets);
  const Tensor output = allocate(
      call.output_shape(), call.dtype == DType::f32 ? ScalarType::Float : call.query.scalar_type());
  const Tensor logsumexp = allocate(call.logsumexp_shape(), ScalarType::Float);
  attend(active_kernels(), torch_machine().threads,
         {.sequences = sequences,
          .query_heads = call.query.size(1),
          .kv_heads = key.size(1),
          .dtype = call.dtype,
          .query_strides = query_strides,
          .mask_strides = {mask.strides[1], mask.strides[2]},
          .output_strides = output_strides,
          .keys = cache_of(key, call.key),
          .values = cache_of(value, call.value),
          .key_head_stride = byte_stride(key, 1),
          .value_head_stride = byte_stride(value, 1),
          .logits = {call.scale, call.softcap, mask.is_boolean, mask.dtype, mask.strides[3]},
          .causal = call.causal != Causal::none,
          .window = call.window,
          .sinks = call.sinks ? sinks.data() : nullptr,
          .output = static_cast<uint8_t*>(output.mutable_data_ptr()),
          .logsumexp = static_cast<float*>(logsumexp.mutable_data_ptr()),
          .logit_offsets = static_cast<const float*>(offsets.data())});
  return {output, logsumexp};
}

// The sequences of a paged call, without their pages.
std::vector<Sequence> read_sequences(const PagedAttentionCall& call, const Tensor& query) {
  const Indices start_of = indices_of(call.query_starts), length_of = indices_of(call.key_lengths);
  const int64_t count = call.key_lengths.size(0), tokens = query.size(0);
  std::vector<Sequence> sequences(count);
  int64_t start = start_of(0);
  TQ_CHECK(start == 0, "query_starts must begin with 0, got ", start);
  for (int64_t n = 0; n < count; ++n) {
    const int64_t end = start_of(n + 1), length = length_of(n);
    TQ_CHECK(end >= start && end <= tokens, "query_starts must rise from 0 to query's ", tokens,
             " tokens, got ", end, " after ", start);
    TQ_CHECK(length >= end - start && length <= call.capacity, "key_lengths[", n,
             "] must be from its ", end - start, " queries to the ", call.capacity,
             " positions of a row of block_table and of any key_mask, got ", length);
    sequences[n] = {.queries = end - start,
                    .keys = length,
                    .first_position = length - (end - start),
                    .query = bytes_of(query) + start * byte_stride(query, 0),
                    .mask = mask_of(call.mask, n),
                    .first_output = start * query.size(1)};
    start = end;
  }
  TQ_CHECK(start == tokens, "query_starts must end with query's ", tokens, " tokens, got ", start);
  return sequences;
}

// A checked copy of the entries of `block_table` that the sequences see, which then point into it.
std::vector<int64_t> read_pages(const Tensor& block_table, const Tensor& pool, int64_t window,
                                std::span<Sequence> sequences) {
  const Indices page_of = indices_of(block_table);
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

Tensor rotated(const Tensor& x, int block, ScalarType type) {
  return run_kv_read({check_floats(x, "x"), block, type, parse_dtype(type, "dtype")});
}

}  // namespace

// An output that is to be rotated stays in FP32 until then, and so needs a query of that type.
std::tuple<Tensor, Tensor> run_paged_attention(PagedAttentionCall call) {
  const bool rotates = call.output_rotation > 1;
  const Tensor query = rotates && call.dtype != DType::f32
                           ? rotated(call.query, 1, ScalarType::Float)
                           : with_dense_rows(call.query);
  call.dtype = parse_dtype(query.scalar_type(), "query");
  std::vector<Sequence> sequences = read_sequences(call, query);
  const std::vector<int64_t> pages =
      read_pages(call.block_table, call.key.tensor, call.window, sequences);
  auto [output, logsumexp] =
      run(call, sequences, {byte_stride(query, 1), byte_stride(query, 0)}, {1, query.size(1)});
  if (rotates) output = rotated(output, call.output_rotation, call.query.scalar_type());
  return {output, logsumexp};
}

std::tuple<Tensor, Tensor> run_attention(const AttentionCall& call) {
  const Tensor query = with_dense_rows(call.query);
  const int64_t heads = query.size(1), queries = query.size(2), keys = call.key.tensor.size(2);
  std::vector<int64_t> pages(query.numel() ? query.size(0) : 0);
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<Sequence> sequences;
  sequences.reserve(pages.size());
  for (const int64_t& b : pages) {
    sequences.push_back({.queries = queries,
                         .keys = keys,
                         .first_position = call.causal == Causal::lower_right ? keys - queries : 0,
                         .pages = &b,
                         .query = bytes_of(query) + b * byte_stride(query, 0),
                         .mask = mask_of(call.mask, b),
                         .first_output = b * heads * queries});
  }
  return run(call, sequences, {byte_stride(query, 1), byte_stride(query, 2)}, {queries, 1});
}

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("attention", kBoxed<check_attention, run_attention>);
  m.impl("paged_attention", kBoxed<check_paged_attention, run_paged_attention>);
}

}  // namespace tq::cpu::attention
