// The private op that appends to a KV cache and attends to it.
#include <torch/csrc/stable/library.h>

#include "cpu/attention/binding.h"

namespace tq::cpu::attention {
namespace {

// Writes rows at position `at`, and gives a view from position `first` to their end.
Tensor appended(Tensor cache, const Tensor& rows, const Text& format, int64_t first, int64_t at) {
  constexpr const char* kShape = "(batch, kv heads, positions, row)";
  check_rank(cache, "a cache", 4, kShape);
  check_rank(rows, "new rows", 4, kShape);
  TQ_CHECK(rows.size(0) == cache.size(0), "the cache holds a batch of ", cache.size(0),
           ", and got one of ", rows.size(0));
  const int64_t count = rows.size(2);
  TQ_CHECK(first >= 0 && first <= at && at <= cache.size(2) - count, "a cache must have room for ",
           count, " rows at ", at, ", which is not before ", first);
  kv_write_op(torch::stable::narrow(cache, 2, at, count), rows, format);
  return torch::stable::narrow(cache, 2, first, at + count - first);
}

// kv_write for keys and values, then attention, in one call; see csrc/cpu/layer/ops.cpp.
std::tuple<Tensor, Tensor> append_and_attend_op(const Tensor& query, const Tensor& key_cache,
                                                const Tensor& value_cache, const Text& key_format,
                                                const Text& value_format, const Tensor& key,
                                                const Tensor& value, int64_t first, int64_t at,
                                                const std::optional<Tensor>& mask, double scale,
                                                double softcap, const Text& causal,
                                                int64_t window) {
  return attention_op(query, appended(key_cache, key, key_format, first, at),
                      appended(value_cache, value, value_format, first, at), key_format,
                      value_format, mask, std::nullopt, scale, softcap, causal, window,
                      std::nullopt);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(_torchqkern, CPU, m) {
  m.impl("append_and_attend", TORCH_BOX(&append_and_attend_op));
}

}  // namespace tq::cpu::attention
