// The private op that appends to a KV cache and attends to it: in one call, what torchqkern/_kv/
// does in a dozen. balance.py there says how keys and queries are changed on the way.
#include <torch/csrc/stable/library.h>

#include <numeric>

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

// x: (batch, heads, length, head size). Gives its rows as `type`, each after change(head, row,
// floats) and a Hadamard rotation in blocks of `block`.
template <class Change>
Tensor turned(const Tensor& x, int64_t block, ScalarType type, const Change& change) {
  constexpr double kWork = 4;  // for each number
  check_rank(x, "new rows", 4, "(batch, heads, length, head size)");
  TQ_CHECK(x.is_cpu(), "new rows must be on the CPU, got ", device_text(x));
  const KvRows checked = check_hadamard(x, block).source;
  const int dim = checked.dim;
  const Tensor source = with_dense_rows(x), y = allocate(with_tail(x.sizes(), 0, {}), type);
  const StridedRows rows = strided(source, checked);
  const DType dtype = parse_dtype(type, "dtype");
  uint8_t* out = static_cast<uint8_t*>(y.mutable_data_ptr());
  const KernelTable& kernels = active_kernels();
  const int64_t length = x.size(2), heads = x.size(0) * x.size(1);
  for_each_task(torch_machine().threads, heads, kWork * x.numel(), [&](int64_t head) {
    alignas(64) float floats[kMaxHeadDim];
    for (int64_t row = head * length; row < (head + 1) * length; ++row) {
      kernels.read_row(rows.format->id, rows.row(row), dim, floats);
      change(head, row, floats);
      if (block > 1) kernels.hadamard(floats, dim, block);
      kernels.write_floats(floats, dim, dtype, out + row * dim * size_of(dtype));
    }
  });
  return y;
}

void unchanged(int64_t, int64_t, float*) {}

// A rotation can gather more in one value than FP16 holds.
ScalarType widened(const Tensor& x) {
  return x.scalar_type() == ScalarType::Half ? ScalarType::Float : x.scalar_type();
}

// The offsets and scales of each KV head. Heads are counted through the batch.
class Balance {
 public:
  Balance(const Tensor& balance, const Tensor& query, const Tensor& key)
      : tensor_(as_contiguous(balance)), dim_(key.size(3)) {
    TQ_CHECK(balance.is_cpu() && balance.scalar_type() == ScalarType::Float &&
                 balance.numel() == key.size(0) * key.size(1) * 2 * dim_ && key.size(1) > 0,
             "the cache holds a batch of ", balance.size(0), ", and got one of ", key.size(0),
             ", or other heads");
    TQ_CHECK(
        query.size(0) == key.size(0) && query.size(1) % key.size(1) == 0 && query.size(3) == dim_,
        "query must fit key, ", shape_text(key.sizes()), "; got ", shape_text(query.sizes()));
    group_ = query.size(1) / key.size(1);
    data_ = static_cast<const float*>(tensor_.const_data_ptr());
  }

  void apply(int64_t kv_head, float* key) const {
    const float *offset = data_ + kv_head * 2 * dim_, *scale = offset + dim_;
    for (int64_t i = 0; i < dim_; ++i) key[i] = (key[i] - offset[i]) / scale[i];
  }

  // `lacking`, if not null, gets what the query's dot products with stored keys lack.
  void meet(int64_t head, float* query, float* lacking) const {
    const float *offset = data_ + head / group_ * 2 * dim_, *scale = offset + dim_;
    if (lacking) *lacking = std::inner_product(query, query + dim_, offset, 0.0);
    for (int64_t i = 0; i < dim_; ++i) query[i] *= scale[i];
  }

 private:
  Tensor tensor_;
  const float* data_;
  int64_t dim_, group_;
};

// A rotation is the size of its blocks, or 0 for none. Rotated keys have a balance.
Tensor append_and_attend_op(Tensor query, Tensor key, Tensor value, const Tensor& key_cache,
                            const Tensor& value_cache, const Text& key_format,
                            const Text& value_format, const std::optional<Tensor>& key_balance,
                            int64_t key_rotation, int64_t value_rotation, int64_t first, int64_t at,
                            const std::optional<Tensor>& mask, double scale, double softcap,
                            const Text& causal, int64_t window) {
  const ScalarType type = query.scalar_type();
  std::optional<Tensor> offsets;
  if (key_rotation) {
    TQ_CHECK(key_balance && query.dim() == 4 && key.dim() == 4,
             "rotated keys must have a balance, and four dimensions as the query must");
    const Balance balance(*key_balance, query, key);
    if (softcap != 0) offsets = allocate(with_tail(query.sizes(), 1, {}), ScalarType::Float);
    float* lacking = offsets ? static_cast<float*>(offsets->mutable_data_ptr()) : nullptr;
    query = turned(query, key_rotation, widened(query), [&](int64_t head, int64_t row, float* x) {
      balance.meet(head, x, lacking ? lacking + row : nullptr);
    });
    key = turned(key, key_rotation, ScalarType::Float,
                 [&](int64_t head, int64_t, float* x) { balance.apply(head, x); });
  } else if (value_rotation && widened(query) != type) {
    query = turned(query, 1, widened(query), unchanged);
  }
  if (value_rotation) value = turned(value, value_rotation, widened(value), unchanged);
  const Tensor y = std::get<0>(attention_op(query, appended(key_cache, key, key_format, first, at),
                                            appended(value_cache, value, value_format, first, at),
                                            key_format, value_format, mask, std::nullopt, scale,
                                            softcap, causal, window, offsets));
  if (!value_rotation && y.scalar_type() == type) return y;
  return turned(y, std::max<int64_t>(value_rotation, 1), type, unchanged);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(_torchqkern, CPU, m) {
  m.impl("append_and_attend", TORCH_BOX(&append_and_attend_op));
}

}  // namespace tq::cpu::attention
