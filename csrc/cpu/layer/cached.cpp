#include "cpu/layer/cached.h"

#include <numeric>

#include "cpu/attention/attention.h"
#include "cpu/layer/turning.h"

namespace tq::cpu::attention {
namespace {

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
  check_logit_options(part.scale, part.softcap, part.is_causal ? Causal::lower_right : Causal::none,
                      part.window);
  const Turns turns{part.key_rotation, part.value_rotation,
                    part.balance ? &parts.tensor(part.balance) : nullptr, part.softcap != 0};
  const MaskView mask =
      checked_mask(parts, part.mask, {pass.batch, sizes.query_heads, pass.length, keys.count()});
  as_stored(pass, sizes, turns, heads, y,
            [&](const NewRows& query, const NewRows& key, const NewRows& value, float* offsets,
                void* out) {
              keys.append(pass, key);
              values.append(pass, value);
              attend_to(pass, part, sizes, query, keys, values, mask, offsets, out);
            });
}

}  // namespace tq::cpu::attention
