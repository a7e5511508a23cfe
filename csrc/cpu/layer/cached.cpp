// torchqkern/_kv/balance.py says how keys and queries are changed on the way.
#include "cpu/layer/cached.h"

#include <numeric>

#include "cpu/attention/attention.h"
#include "cpu/attention/binding.h"
#include "cpu/layer/buffer.h"

namespace tq::cpu::attention {
namespace {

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

void unchanged(int64_t, int64_t, float*) {}

// The keys or the values of a cache, which have room for the new ones.
class Stored {
 public:
  Stored(const Pass& pass, const Tensor& rows, std::string_view format, const CachePart& part,
         HeadSizes sizes)
      : format_(parse_kv_format(format, "a cache's format")), part_(part) {
    check_rank(rows, "a cache", 4, "(batch, kv heads, positions, row)");
    TQ_CHECK(rows.is_cpu(), "a cache must be on the CPU, got ", device_text(rows));
    dim_ = check_stored(rows, "a cache", format_).dim;
    check_writable(rows, "a cache");
    const ShapeView shape = rows.sizes(), strides = rows.strides();
    TQ_CHECK(shape[0] == pass.batch, "the cache holds a batch of ", shape[0], ", and got one of ",
             pass.batch);
    TQ_CHECK(shape[1] == sizes.kv_heads && dim_ == sizes.head_dim, "the cache must hold ",
             sizes.kv_heads, " heads of ", sizes.head_dim, ", got ", shape[1], " of ", dim_);
    TQ_CHECK(part.first >= 0 && part.first <= part.at &&
                 part.at <= std::min(shape[2], kMaxPositions) - pass.length,
             "a cache must have room for ", pass.length, " rows at ", part.at,
             ", which is not before ", part.first);
    const int64_t size = rows.element_size();
    data_ = static_cast<uint8_t*>(rows.mutable_data_ptr());
    axes_ = {{pass.batch, strides[0] * size},
             {shape[1], strides[1] * size},
             {pass.length, strides[2] * size}};
  }

  void append(const Pass& pass, const NewRows& rows) const {
    write_rows(active_kernels(), pass.machine.threads,
               {rows.row(0),
                &float_format(rows.dtype),
                dim_,
                {{rows.heads * rows.length, dim_ * size_of(rows.dtype)}}},
               {data_ + part_.at * axes_[2].stride, &format_, dim_, axes_});
  }
  int64_t count() const { return part_.at + axes_[2].size - part_.first; }
  int64_t head_stride() const { return axes_[1].stride; }
  Cache seen() const {
    return {data_ + part_.first * axes_[2].stride,
            &format_,
            dim_,
            axes_[0].stride,
            axes_[2].stride,
            count(),
            nullptr};
  }

 private:
  const KvFormat& format_;
  const CachePart& part_;
  int dim_;
  uint8_t* data_;
  std::vector<StridedRows::Axis> axes_;
};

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

MaskView checked_mask(const Parts& parts, Listed place, ShapeView logits) {
  if (!place) return {};
  const Tensor& mask = parts.tensor(place);
  TQ_CHECK(mask.is_cpu() && mask.dim() == 4 && mask.scalar_type() == ScalarType::Bool,
           "mask must be on the CPU, of bools, and have four dimensions");
  check_mask(mask, logits);
  MaskView view{.tensor = &mask, .is_boolean = true};
  for (int i = 0; i < 4; ++i) view.strides[i] = mask.size(i) > 1 ? mask.stride(i) : 0;
  return view;
}

void attend_to(const Pass& pass, const CachePart& part, HeadSizes sizes, const NewRows& query,
               const Stored& keys, const Stored& values, const MaskView& mask, const float* offsets,
               void* y) {
  const int64_t length = pass.length, rows = sizes.query_heads * length;
  const int64_t row_bytes = query.dim * size_of(query.dtype);
  std::vector<int64_t> pages(pass.batch);
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<Sequence> sequences;
  for (const int64_t& b : pages) {
    sequences.push_back({.queries = length,
                         .keys = keys.count(),
                         .first_position = part.is_causal ? keys.count() - length : 0,
                         .pages = &b,
                         .query = query.row(b * rows),
                         .mask = mask.tensor ? mask.data() + b * mask.strides[0] : nullptr,
                         .first_output = b * rows});
  }
  std::vector<float> logsumexp(pass.batch * rows);
  attend(active_kernels(), pass.machine.threads,
         {.sequences = sequences,
          .query_heads = sizes.query_heads,
          .kv_heads = sizes.kv_heads,
          .dtype = query.dtype,
          .query_strides = {length * row_bytes, row_bytes},
          .mask_strides = {mask.strides[1], mask.strides[2]},
          .output_strides = {length, 1},
          .keys = keys.seen(),
          .values = values.seen(),
          .key_head_stride = keys.head_stride(),
          .value_head_stride = values.head_stride(),
          .logits = {float(part.scale), float(part.softcap), true, mask.dtype, mask.strides[3]},
          .causal = part.is_causal != 0,
          .window = part.window,
          .output = static_cast<uint8_t*>(y),
          .logsumexp = logsumexp.data(),
          .logit_offsets = offsets});
}

}  // namespace

void append_and_attend(const Pass& pass, const Parts& parts, const CachePart& part, HeadSizes sizes,
                       const Heads& heads, void* y) {
  const Stored keys(pass, parts.tensor(part.keys), name_in(part.key_format), part, sizes);
  const Stored values(pass, parts.tensor(part.values), name_in(part.value_format), part, sizes);
  TQ_CHECK(sizes.query_heads % sizes.kv_heads == 0,
           "query heads must be a multiple of KV heads, got ", sizes.query_heads, " and ",
           sizes.kv_heads);
  check_logit_options(part.scale, part.softcap, part.is_causal ? Causal::lower_right : Causal::none,
                      part.window);
  const int dim = sizes.head_dim;
  const int key_block = check_rotation(part.key_rotation, "key_rotation", dim);
  const int value_block = check_rotation(part.value_rotation, "value_rotation", dim);
  const MaskView mask =
      checked_mask(parts, part.mask, {pass.batch, sizes.query_heads, pass.length, keys.count()});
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
  if (part.key_rotation) {
    const Balance balance(pass, parts.tensor(part.balance), sizes);
    if (part.softcap != 0) offsets.resize(query.heads * query.length);
    turn(query, key_block, wide, [&](int64_t head, int64_t row, float* x) {
      balance.meet(head, x, offsets.empty() ? nullptr : &offsets[row]);
    });
    turn(key, key_block, DType::f32,
         [&](int64_t head, int64_t, float* x) { balance.apply(head, x); });
  } else if (part.value_rotation && wide != pass.dtype) {
    turn(query, 1, wide, unchanged);
  }
  if (part.value_rotation) turn(value, value_block, wide, unchanged);
  keys.append(pass, key);
  values.append(pass, value);

  NewRows output = query;
  output.data = part.value_rotation || query.dtype != pass.dtype ? room(query, query.dtype) : y;
  attend_to(pass, part, sizes, query, keys, values, mask,
            offsets.empty() ? nullptr : offsets.data(), output.data);
  if (output.data != y) turned(pass, output, value_block, pass.dtype, y, unchanged);
}

}  // namespace tq::cpu::attention
