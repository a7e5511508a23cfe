// The calls of attention and paged_attention; see checks.h.
#pragma once

#include <array>

#include "common/attention_checks.h"

namespace tq {

inline constexpr const char* kQueryDevice = "the device of query";

// A mask broadcast to (batch, query heads, queries, keys). A paged call's batch is its sequences.
struct MaskView {
  const Tensor* tensor = nullptr;    // null for none
  std::array<int64_t, 4> strides{};  // in bytes
  bool is_boolean = true;
  DType dtype{};  // unless boolean

  const uint8_t* data() const {
    return tensor ? static_cast<const uint8_t*>(tensor->const_data_ptr()) : nullptr;
  }
};

// Of attention, and what paged_attention shares with it.
struct AttentionCall {
  const Tensor& query;  // (*, query heads, ..., head size)
  DType dtype;
  KvRows key, value;  // (pages, kv heads, page size, row), where a dense batch entry is a page
  const OptionalTensor& sinks;  // (query heads,)
  DType sink_dtype;
  const OptionalTensor& logit_offsets;  // shaped like the logsumexp
  float scale, softcap;
  Causal causal;
  int64_t window;
  MaskView mask;
  int output_rotation = 1;  // the size of the Hadamard blocks

  Shape output_shape() const { return with_tail(query.sizes(), 1, {value.dim}); }
  Shape logsumexp_shape() const { return with_tail(query.sizes(), 1, {}); }
};

// What an op calls its keys and values, and their shape.
struct StoredNames {
  const char *key, *value, *shape;
};

// For a query of the op's rank.
inline AttentionCall check_operands(const StoredNames& names, const Tensor& query,
                                    const Tensor& key, const Tensor& value, const Text& key_format,
                                    const Text& value_format, const OptionalTensor& sinks,
                                    const OptionalTensor& logit_offsets, double scale,
                                    double softcap, Causal causal, int64_t window) {
  const SameDevice check_device(query, kQueryDevice);
  check_device(key, names.key);
  check_device(value, names.value);
  check_device(sinks, "sinks");
  check_device(logit_offsets, "logit_offsets");
  const KvRows keys = check_stored(key, names.key, parse_kv_format(key_format, "key_format"));
  const KvRows values =
      check_stored(value, names.value, parse_kv_format(value_format, "value_format"));
  check_rank(key, names.key, 4, names.shape);
  check_rank(value, names.value, 4, names.shape);
  const KvRows queries = check_floats(query, "query");
  check_same_head_dim(queries, "query", keys, names.key);
  check_same_positions(key, names.key, value, names.value);
  check_heads(query, key, names.key, sinks);
  check_logit_options(scale, softcap, causal, window);
  const AttentionCall call{query,
                           queries.format.dtype,
                           keys,
                           values,
                           sinks,
                           sinks ? parse_dtype(sinks->scalar_type(), "sinks") : DType::f32,
                           logit_offsets,
                           static_cast<float>(scale),
                           static_cast<float>(softcap),
                           causal,
                           window};
  if (logit_offsets) {
    TQ_CHECK(logit_offsets->scalar_type() == ScalarType::Float,
             "logit_offsets must be float32, got ", logit_offsets->scalar_type());
    check_shape(*logit_offsets, "logit_offsets", call.logsumexp_shape(), "query.shape[:-1]");
  }
  return call;
}

inline AttentionCall check_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                     const Text& key_format, const Text& value_format,
                                     const OptionalTensor& mask, const OptionalTensor& sinks,
                                     double scale, double softcap, const Text& causal,
                                     int64_t window, const OptionalTensor& logit_offsets) {
  check_rank(query, "query", 4, "(batch, query heads, queries, head size)");
  AttentionCall call = check_operands({"key", "value", "(batch, kv heads, keys, row)"}, query, key,
                                      value, key_format, value_format, sinks, logit_offsets, scale,
                                      softcap, parse_causal(causal), window);
  TQ_CHECK(key.size(0) == query.size(0), "key must have query's batch size, ", query.size(0),
           "; got ", key.size(0));
  if (!mask) return call;
  SameDevice(query, kQueryDevice)(mask, "mask");
  check_mask(*mask, {query.size(0), query.size(1), query.size(2), key.size(2)});
  call.mask = {.tensor = &*mask, .is_boolean = mask->scalar_type() == ScalarType::Bool};
  if (!call.mask.is_boolean) call.mask.dtype = parse_dtype(mask->scalar_type(), "mask");
  for (int64_t i = 0; i < mask->dim(); ++i) {
    if (mask->size(i) > 1) call.mask.strides[4 - mask->dim() + i] = byte_stride(*mask, i);
  }
  return call;
}

struct PagedAttentionCall : AttentionCall {
  const Tensor &block_table, &query_starts, &key_lengths;
  int64_t capacity;  // the most positions that a sequence can have
};

inline PagedAttentionCall check_paged_attention(
    const Tensor& query, const Tensor& key_pool, const Tensor& value_pool, const Text& key_format,
    const Text& value_format, const Tensor& block_table, const Tensor& query_starts,
    const Tensor& key_lengths, const OptionalTensor& sinks, double scale, double softcap,
    int64_t window, const OptionalTensor& key_mask, const OptionalTensor& logit_offsets,
    int64_t output_rotation) {
  check_rank(query, "query", 3, "(tokens, query heads, head size)");
  PagedAttentionCall call{check_operands({"key_pool", "value_pool", kPoolShape}, query, key_pool,
                                         value_pool, key_format, value_format, sinks, logit_offsets,
                                         scale, softcap, Causal::lower_right, window),
                          block_table, query_starts, key_lengths};
  const SameDevice check_device(query, kQueryDevice);
  check_device(block_table, "block_table");
  check_device(query_starts, "query_starts");
  check_device(key_lengths, "key_lengths");
  check_device(key_mask, "key_mask");
  check_paging(query, key_pool, block_table, query_starts, key_lengths, key_mask);
  call.output_rotation = check_rotation(output_rotation, "output_rotation", call.value.dim);
  call.capacity =
      std::min(std::min(block_table.size(1), kMaxPositions) * key_pool.size(2), kMaxPositions);
  if (key_mask) {
    call.capacity = std::min(call.capacity, key_mask->size(1));
    call.mask = {&*key_mask, {key_mask->stride(0), 0, 0, key_mask->stride(1)}};
  }
  return call;
}

}  // namespace tq
