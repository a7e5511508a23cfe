// The checks of attention_checks.h put together for each op, and views of its checked tensors.
// Whether the tensors are on one device is left to the back end.
#pragma once

#include <array>
#include <bit>
#include <utility>

#include "common/attention_checks.h"

namespace tq {

// `t`, or a copy if the numbers of a row are not adjacent.
inline Tensor with_dense_rows(const Tensor& t) {
  return t.strides().back() == 1 || t.sizes().back() == 1 ? t : torch::stable::contiguous(t);
}

inline int64_t byte_stride(const Tensor& t, int64_t dim) {
  return t.stride(dim) * static_cast<int64_t>(t.element_size());
}

// In bytes, for the mask broadcast to four dimensions.
inline std::array<int64_t, 4> mask_strides(const Tensor& mask) {
  std::array<int64_t, 4> strides{};
  for (int64_t i = 0; i < mask.dim(); ++i) {
    if (mask.size(i) > 1) strides[4 - mask.dim() + i] = byte_stride(mask, i);
  }
  return strides;
}

// Checked keys or values: (pages, kv heads, page size, row), where a dense batch entry is a page.
struct Stored {
  const char* name;
  const KvFormat& format;
  int dim;
  Tensor tensor;

  Stored(const Tensor& t, const char* name, const char* shape, const KvFormat& format)
      : name(name), format(format), dim(check_stored_rows(t, name, format)), tensor(t) {
    check_rank(t, name, 4, shape);
    tensor = with_dense_rows(t);
  }
};

inline std::pair<Stored, Stored> check_dense_caches(const Tensor& query, const Tensor& key,
                                                    const Tensor& value, const Text& key_format,
                                                    const Text& value_format) {
  constexpr const char* kShape = "(batch, kv heads, keys, row)";
  check_rank(query, "query", 4, "(batch, query heads, queries, head size)");
  std::pair<Stored, Stored> caches{
      Stored(key, "key", kShape, parse_kv_format(key_format, "key_format")),
      Stored(value, "value", kShape, parse_kv_format(value_format, "value_format"))};
  TQ_CHECK(key.size(0) == query.size(0), "key must have query's batch size, ", query.size(0),
           "; got ", key.size(0));
  return caches;
}

inline std::pair<Stored, Stored> check_pools(const Tensor& query, const Tensor& key_pool,
                                             const Tensor& value_pool, const Text& key_format,
                                             const Text& value_format) {
  constexpr const char* kShape = "(blocks, kv heads, block size, row)";
  check_rank(query, "query", 3, "(tokens, query heads, head size)");
  return {Stored(key_pool, "key_pool", kShape, parse_kv_format(key_format, "key_format")),
          Stored(value_pool, "value_pool", kShape, parse_kv_format(value_format, "value_format"))};
}

inline void check_query(const Tensor& query, const Stored& key, const Stored& value,
                        const std::optional<Tensor>& sinks) {
  check_same_head_dim(check_float_rows(query, "query"), "query", key.dim, key.name, key.format);
  check_heads(query, key.tensor, key.name, value.tensor, value.name, sinks);
}

inline void check_logit_offsets(const Tensor& offsets, const Tensor& query) {
  TQ_CHECK(offsets.scalar_type() == ScalarType::Float, "logit_offsets must be float32, got ",
           offsets.scalar_type());
  const Shape rows = with_tail(query.sizes(), 1, {});
  TQ_CHECK(offsets.sizes().equals(rows), "logit_offsets must have shape ", shape_text(rows),
           ", got ", shape_text(offsets.sizes()));
}

// The most positions that a sequence can have.
inline int64_t paged_capacity(const Tensor& pool, const Tensor& block_table,
                              const std::optional<Tensor>& key_mask) {
  return std::min({std::min(block_table.size(1), kMaxPositions) * pool.size(2), kMaxPositions,
                   key_mask ? key_mask->size(1) : kMaxPositions});
}

// This and the next three give the head size.
inline int check_rows_for(const Tensor& cache, const char* name, const Tensor& rows,
                          const KvFormat& format) {
  const int dim = check_stored_rows(cache, name, format);
  check_same_head_dim(check_float_rows(rows, "rows"), "rows", dim, name, format);
  check_writable(cache, name);
  return dim;
}

inline int check_write(const Tensor& cache, const Tensor& rows, const KvFormat& format) {
  const int dim = check_rows_for(cache, "cache", rows, format);
  const ShapeView from = rows.sizes(), to = cache.sizes();
  TQ_CHECK(std::equal(from.begin(), from.end() - 1, to.begin(), to.end() - 1),
           "rows and cache must agree in all sizes but the last, got ", shape_text(from), " and ",
           shape_text(to));
  return dim;
}

inline int check_write_slots(const Tensor& pool, const Tensor& rows, const Tensor& slots,
                             const KvFormat& format) {
  check_rank(pool, "pool", 4, "(blocks, kv heads, block size, row)");
  check_rank(rows, "rows", 3, "(tokens, kv heads, head size)");
  const int dim = check_rows_for(pool, "pool", rows, format);
  check_indices(slots, "slots", 1, "(tokens,)");
  TQ_CHECK(rows.size(0) == slots.size(0) && rows.size(1) == pool.size(1), "rows must have shape ",
           shape_text({slots.size(0), pool.size(1), dim}), " for these slots and this pool, got ",
           shape_text(rows.sizes()));
  return dim;
}

inline int check_hadamard(const Tensor& x, int64_t block) {
  const int dim = check_float_rows(x, "x");
  TQ_CHECK(block > 0 && std::has_single_bit<uint64_t>(block) && dim % block == 0,
           "block must be a power of two that divides the head size, ", dim, "; got ", block);
  return dim;
}

}  // namespace tq
