// The checks that the attention and KV ops are put together from.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "common/checks.h"
#include "formats/kv_formats.h"

namespace tq {

// Outside these, a logit over the cap leaves the normal range of FP32.
inline constexpr double kMinSoftcap = 1e-30, kMaxSoftcap = 1e30;

// Keeps positions within 32 bits.
inline constexpr int64_t kMaxPositions = int64_t{1} << 30;

inline constexpr const char* kPoolShape = "(blocks, kv heads, block size, row)";

enum class Causal { none, upper_left, lower_right };

inline const KvFormat& parse_kv_format(std::string_view name, const char* argument) {
  for (const KvFormat& format : kKvFormats) {
    if (format.name == name) return format;
  }
  std::string names;
  for (const KvFormat& format : kKvFormats) {
    names.append(names.empty() ? "" : ", ").append(format.name);
  }
  fail(argument, " must be one of ", names, "; got '", name, "'");
}

inline Causal parse_causal(std::string_view name) {
  if (name == "none") return Causal::none;
  if (name == "upper_left") return Causal::upper_left;
  TQ_CHECK(name == "lower_right", "causal must be 'none', 'upper_left' or 'lower_right', got '",
           name, "'");
  return Causal::lower_right;
}

inline void check_logit_options(double scale, double softcap, Causal causal, int64_t window) {
  TQ_CHECK(std::abs(scale) <= FLT_MAX, "scale must be a finite float32 number, got ", scale);
  TQ_CHECK(softcap == 0 || (softcap >= kMinSoftcap && softcap <= kMaxSoftcap),
           "softcap must be 0, for none, or from ", kMinSoftcap, " to ", kMaxSoftcap, "; got ",
           softcap);
  TQ_CHECK(window >= 0, "window must be positive, or 0 for none; got ", window);
  TQ_CHECK(window == 0 || causal != Causal::none,
           "window needs causal to be 'upper_left' or 'lower_right', got 'none'");
}

inline int check_head_dim(int64_t head_dim, const char* name) {
  TQ_CHECK(head_dim >= 1 && head_dim <= kMaxHeadDim, name, " must have a head size from 1 to ",
           kMaxHeadDim, ", got ", head_dim);
  return static_cast<int>(head_dim);
}

// Checked rows of `dim` numbers: (..., row), with any strides.
struct KvRows {
  const Tensor& tensor;
  const KvFormat& format;
  int dim;
};

// x: (..., head_dim), of floats.
inline KvRows check_floats(const Tensor& x, const char* name) {
  const DType dtype = parse_dtype(x.scalar_type(), name);
  TQ_CHECK(x.dim() >= 1, name, " must have shape (..., head size), got ()");
  return {x, float_format(dtype), check_head_dim(x.sizes().back(), name)};
}

// stored: (..., head_dim) of the format's dtype, or uint8 (..., bytes a row).
inline KvRows check_stored(const Tensor& stored, const char* name, const KvFormat& format) {
  const ScalarType type = format.is_quantized           ? ScalarType::Byte
                          : format.dtype == DType::f32  ? ScalarType::Float
                          : format.dtype == DType::bf16 ? ScalarType::BFloat16
                                                        : ScalarType::Half;
  TQ_CHECK(stored.scalar_type() == type, name, " in ", format.name, " must have dtype ", type,
           ", got ", stored.scalar_type());
  TQ_CHECK(stored.dim() >= 1, name, " must have shape (..., row), got ()");
  const int64_t width = stored.sizes().back();
  if (!format.is_quantized) return {stored, format, check_head_dim(width, name)};
  TQ_CHECK(width % format.block_bytes == 0, name, " in ", format.name,
           " must have rows of whole blocks of ", format.block_bytes, " bytes, got ", width);
  const int64_t blocks = std::min(width / format.block_bytes, kMaxPositions);
  return {stored, format, check_head_dim(blocks * kKvBlock, name)};
}

inline void check_same_head_dim(const KvRows& given, const char* name, const KvRows& stored,
                                const char* stored_name) {
  TQ_CHECK(
      given.dim == stored.dim, name, " must have the head size of ", stored_name, ", ", stored.dim,
      "; got ", given.dim,
      stored.format.is_quantized && given.dim % kKvBlock ? " (pad it to a multiple of 32)" : "");
}

// The size of a Hadamard matrix's blocks, where 0 stands for none. Gives 1 for that.
inline int check_rotation(int64_t block, const char* name, int head_dim) {
  TQ_CHECK(
      block == 0 || (block > 0 && std::has_single_bit<uint64_t>(block) && head_dim % block == 0),
      name, " must be 0, for none, or a power of two that divides the head size, ", head_dim,
      "; got ", block);
  return std::max(static_cast<int>(block), 1);
}

// key and value: (*, kv heads, *, row), of rank 4.
inline void check_same_positions(const Tensor& key, const char* key_name, const Tensor& value,
                                 const char* value_name) {
  const ShapeView keys = key.sizes(), values = value.sizes();
  TQ_CHECK(std::equal(keys.begin(), keys.end() - 1, values.begin()), key_name, " and ", value_name,
           " must agree in all sizes but the last, got ", shape_text(keys), " and ",
           shape_text(values));
  TQ_CHECK(keys[2] <= kMaxPositions, key_name, " must have at most ", kMaxPositions,
           " positions, got ", keys[2]);
}

// query: (*, query heads, ..., head_dim)
inline void check_heads(const Tensor& query, const Tensor& key, const char* key_name,
                        const OptionalTensor& sinks) {
  const int64_t heads = query.size(1), kv_heads = key.size(1);
  TQ_CHECK(heads == 0 || (kv_heads > 0 && heads % kv_heads == 0),
           "query's heads must be a multiple of ", key_name, "'s, got ", heads, " and ", kv_heads);
  if (!sinks) return;
  TQ_CHECK(sinks->dim() == 1 && sinks->size(0) == heads, "sinks must have shape (", heads,
           ",), one for each query head; got ", shape_text(sinks->sizes()));
}

// logits: (batch, query heads, queries, keys)
inline void check_mask(const Tensor& mask, ShapeView logits) {
  const ScalarType type = mask.scalar_type();
  TQ_CHECK(type == ScalarType::Bool || type == ScalarType::Float || type == ScalarType::BFloat16 ||
               type == ScalarType::Half,
           "mask must be bool, float32, bfloat16 or float16, got ", type);
  const ShapeView sizes = mask.sizes();
  const auto broadcasts = [](int64_t from, int64_t to) { return from == 1 || from == to; };
  TQ_CHECK(sizes.size() <= logits.size() &&
               std::equal(sizes.begin(), sizes.end(), logits.end() - sizes.size(), broadcasts),
           "mask must broadcast to (batch, query heads, queries, keys) = ", shape_text(logits),
           ", got ", shape_text(sizes));
}

inline void check_indices(const Tensor& t, const char* name, int64_t rank, const char* shape) {
  check_index_dtype(t, name);
  check_rank(t, name, rank, shape);
}

inline void check_paging(const Tensor& query, const Tensor& pool, const Tensor& block_table,
                         const Tensor& query_starts, const Tensor& key_lengths,
                         const OptionalTensor& key_mask) {
  TQ_CHECK(pool.size(2) > 0, "key_pool must have a positive block size, got shape ",
           shape_text(pool.sizes()));
  check_indices(block_table, "block_table", 2, "(sequences, blocks)");
  check_indices(query_starts, "query_starts", 1, "(sequences + 1,)");
  check_indices(key_lengths, "key_lengths", 1, "(sequences,)");
  const int64_t count = block_table.size(0);
  TQ_CHECK(query_starts.size(0) - 1 == count && key_lengths.size(0) == count, "for the ", count,
           " sequences of block_table, query_starts must have one entry more and key_lengths as "
           "many; got ",
           query_starts.size(0), " and ", key_lengths.size(0));
  TQ_CHECK(count > 0 || query.size(0) == 0, "block_table must have a sequence for query's ",
           query.size(0), " tokens, got none");
  if (!key_mask) return;
  TQ_CHECK(key_mask->scalar_type() == ScalarType::Bool, "key_mask must be bool, got ",
           key_mask->scalar_type());
  TQ_CHECK(key_mask->dim() == 2 && key_mask->size(0) == count, "key_mask must have shape (", count,
           ", positions), a row for each sequence; got ", shape_text(key_mask->sizes()));
}

// Taken in order of stride, each dimension must step over all that the ones before it span.
inline void check_writable(const Tensor& t, const char* name) {
  if (t.numel() == 0) return;
  const ShapeView sizes = t.sizes(), strides = t.strides();
  TQ_CHECK(sizes.back() == 1 || strides.back() == 1, name,
           " must have a contiguous last dimension, got strides ", shape_text(strides));
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t span = 0;
    for (size_t j = 0; j < sizes.size(); ++j) {
      if (j != i && strides[j] <= strides[i]) span += (sizes[j] - 1) * strides[j];
    }
    TQ_CHECK(sizes[i] == 1 || strides[i] > span, name, " must not overlap itself, got shape ",
             shape_text(sizes), " with strides ", shape_text(strides));
  }
}

}  // namespace tq
