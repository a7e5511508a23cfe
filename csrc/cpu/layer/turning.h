// Takes new queries, keys and values to the coordinates of a cache's rows, and attention's output
// back. torchqkern/_kv/balance.py says how.
#pragma once

#include <numeric>

#include "cpu/attention/binding.h"
#include "cpu/layer/buffer.h"
#include "cpu/layer/halves.h"

namespace tq::cpu::attention {

// (heads, length, dim), where heads are counted through the batch.
struct NewRows {
  void* data;
  DType dtype;
  int64_t heads, length;
  int dim;

  uint8_t* row(int64_t index) const {
    return static_cast<uint8_t*>(data) + index * dim * size_of(dtype);
  }
};

// Writes x's rows to y as `dtype`, each after change(head, row, floats) and a Hadamard rotation in
// blocks of `block`.
template <class Change>
NewRows turned(const Pass& pass, const NewRows& x, int block, DType dtype, void* y,
               const Change& change) {
  constexpr double kWork = 4;  // for each number
  const NewRows out{y, dtype, x.heads, x.length, x.dim};
  const KernelTable& kernels = active_kernels();
  for_each_task(pass.machine.threads, x.heads, kWork * x.heads * x.length * x.dim,
                [&](int64_t head) {
                  alignas(64) float floats[kMaxHeadDim];
                  for (int64_t row = head * x.length; row < (head + 1) * x.length; ++row) {
                    kernels.read_row(float_format(x.dtype).id, x.row(row), x.dim, floats);
                    change(head, row, floats);
                    if (block > 1) kernels.hadamard(floats, x.dim, block);
                    kernels.write_floats(floats, x.dim, dtype, out.row(row));
                  }
                });
  return out;
}

inline void unchanged(int64_t, int64_t, float*) {}

// The offsets and scales of each KV head. Heads are counted through the batch.
class Balance {
 public:
  Balance(const Pass& pass, const Tensor& balance, HeadSizes sizes)
      : floats_(balance, "a balance"),
        dim_(sizes.head_dim),
        group_(sizes.query_heads / sizes.kv_heads) {
    TQ_CHECK(
        floats_.dtype == DType::f32 && balance.numel() == pass.batch * sizes.kv_heads * 2 * dim_,
        "a balance must hold two float32 rows for each KV head, got ", shape_text(balance.sizes()));
    data_ = static_cast<const float*>(floats_.data());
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
  Floats floats_;
  const float* data_;
  int64_t dim_, group_;
};

// A rotation is the size of its blocks, or 0 for none. Rotated keys have a balance.
struct Turns {
  int64_t key_rotation, value_rotation;
  const Tensor* balance;
  bool has_softcap;
};

// Calls attend(query, key, value, logit offsets or null, output), whose output is like its query.
template <class Attend>
void as_stored(const Pass& pass, HeadSizes sizes, const Turns& turns, const Heads& heads, void* y,
               const Attend& attend) {
  TQ_CHECK(sizes.query_heads % sizes.kv_heads == 0,
           "query heads must be a multiple of KV heads, got ", sizes.query_heads, " and ",
           sizes.kv_heads);
  TQ_CHECK(turns.balance || !turns.key_rotation, "rotated keys must have a balance");
  const int dim = check_head_dim(sizes.head_dim, "query");
  const int key_block = check_rotation(turns.key_rotation, "key_rotation", dim);
  const int value_block = check_rotation(turns.value_rotation, "value_rotation", dim);
  if (pass.tokens() == 0) return;

  NewRows query{heads.query, pass.dtype, pass.batch * sizes.query_heads, pass.length, dim};
  NewRows key{heads.key, pass.dtype, pass.batch * sizes.kv_heads, pass.length, dim}, value = key;
  value.data = heads.value;
  std::vector<Buffer> buffers;
  const auto room = [&](const NewRows& rows, DType dtype) {
    return buffers.emplace_back(rows.heads * rows.length * dim, dtype).data();
  };
  const auto turn = [&](NewRows& rows, int block, DType dtype, const auto& change) {
    rows = turned(pass, rows, block, dtype, room(rows, dtype), change);
  };
  // A rotation can gather more in one value than FP16 holds.
  const DType wide = pass.dtype == DType::f16 ? DType::f32 : pass.dtype;
  std::vector<float> offsets;
  if (turns.key_rotation) {
    const Balance balance(pass, *turns.balance, sizes);
    if (turns.has_softcap) offsets.resize(query.heads * query.length);
    turn(query, key_block, wide, [&](int64_t head, int64_t row, float* x) {
      balance.meet(head, x, offsets.empty() ? nullptr : &offsets[row]);
    });
    turn(key, key_block, DType::f32,
         [&](int64_t head, int64_t, float* x) { balance.apply(head, x); });
  } else if (turns.value_rotation && wide != pass.dtype) {
    turn(query, 1, wide, unchanged);
  }
  if (turns.value_rotation) turn(value, value_block, wide, unchanged);

  NewRows output = query;
  output.data = turns.value_rotation || query.dtype != pass.dtype ? room(query, query.dtype) : y;
  attend(query, key, value, offsets.empty() ? nullptr : offsets.data(), output.data);
  if (output.data != y) turned(pass, output, value_block, pass.dtype, y, unchanged);
}

}  // namespace tq::cpu::attention
