// The calls of the ops around a KV cache; see checks.h.
#pragma once

#include <bit>

#include "common/attention_checks.h"

namespace tq {

struct KvWriteCall {
  KvRows cache;  // writable, and so with dense rows
  KvRows rows;
};

inline KvWriteCall check_rows_for(const Tensor& cache, const char* name, const Tensor& rows,
                                  const Text& format) {
  const KvWriteCall call{check_stored(cache, name, parse_kv_format(format, "format")),
                         check_floats(rows, "rows")};
  check_same_head_dim(call.rows, "rows", call.cache, name);
  check_writable(cache, name);
  return call;
}

inline KvWriteCall check_kv_write(const Tensor& cache, const Tensor& rows, const Text& format) {
  SameDevice(cache, "the device of cache")(rows, "rows");
  const KvWriteCall call = check_rows_for(cache, "cache", rows, format);
  const ShapeView from = rows.sizes(), to = cache.sizes();
  TQ_CHECK(std::equal(from.begin(), from.end() - 1, to.begin(), to.end() - 1),
           "rows and cache must agree in all sizes but the last, got ", shape_text(from), " and ",
           shape_text(to));
  return call;
}

// The cache is a pool, and the rows are (tokens, kv heads, head size).
struct KvWriteSlotsCall : KvWriteCall {
  const Tensor& slots;
};

inline KvWriteSlotsCall check_kv_write_slots(const Tensor& pool, const Tensor& rows,
                                             const Tensor& slots, const Text& format) {
  const SameDevice check_device(pool, "the device of pool");
  check_device(rows, "rows");
  check_device(slots, "slots");
  check_rank(pool, "pool", 4, kPoolShape);
  check_rank(rows, "rows", 3, "(tokens, kv heads, head size)");
  const KvWriteCall call = check_rows_for(pool, "pool", rows, format);
  check_indices(slots, "slots", 1, "(tokens,)");
  TQ_CHECK(rows.size(0) == slots.size(0) && rows.size(1) == pool.size(1), "rows must have shape ",
           shape_text({slots.size(0), pool.size(1), call.rows.dim}),
           " for these slots and this pool, got ", shape_text(rows.sizes()));
  return {call, slots};
}

// Of kv_read, whose block is 1, and of hadamard.
struct KvReadCall {
  KvRows source;
  int block;
  ScalarType type;  // of the result
  DType dtype;

  Shape result_shape() const { return with_tail(source.tensor.sizes(), 1, {source.dim}); }
};

inline KvReadCall check_kv_read(const Tensor& cache, const Text& format, ScalarType type) {
  return {check_stored(cache, "cache", parse_kv_format(format, "format")), 1, type,
          parse_dtype(type, "dtype")};
}

inline KvReadCall check_hadamard(const Tensor& x, int64_t block) {
  const KvRows rows = check_floats(x, "x");
  TQ_CHECK(block > 0 && std::has_single_bit<uint64_t>(block) && rows.dim % block == 0,
           "block must be a power of two that divides the head size, ", rows.dim, "; got ", block);
  return {rows, static_cast<int>(block), x.scalar_type(), rows.format.dtype};
}

}  // namespace tq
