// A decoder layer's weights and settings, as torchqkern/hf/decoder/parts.py fills them in. A list
// of tensors and one struct cost less to pass than fifty arguments. Every read is checked.
#pragma once

#include <cstring>
#include <span>

#include "cpu/binding.h"
#include "cpu/layer/steps.h"
#include "cpu/moe/moe.h"

namespace tq::cpu {

// A contiguous float tensor on the CPU, with at least one dimension.
class Floats {
 public:
  Floats(const Tensor& t, const char* name)
      : dtype(parse_dtype(t.scalar_type(), name)), tensor_(as_contiguous(t)) {
    TQ_CHECK(t.is_cpu() && t.dim() >= 1, name, " must be on the CPU and have a dimension, got ",
             shape_text(t.sizes()), " on ", device_text(t));
  }
  const void* data() const { return tensor_.const_data_ptr(); }
  int64_t width() const { return tensor_.sizes().back(); }
  int64_t rows() const { return leading_count(tensor_.sizes(), 1); }

  const DType dtype;

 private:
  Tensor tensor_;
};

// A quantized matrix, or a stack of them.
struct Projection {
  Weight weight;
  bool int8;
  std::optional<Tensor> scales;  // keeps alive what `weight` points to

  Experts experts() const { return {weight, int8}; }
};

// A place in the list of tensors, counted from 1; 0 for none.
using Listed = int64_t;

struct NormPart {
  Listed weight;
  double epsilon, offset;  // the offset is added to the weight
};

struct MatrixPart {
  Listed packed, scales, bias;  // scales only for a format that has them for its rows
  int64_t rows, columns, is_int8;
  char format[16];
};

// With no `up`, its rows follow the gate's. With no router, the block is dense.
struct FeedForwardPart {
  MatrixPart gate, up, down;
  int64_t is_gelu;
  Listed router;
  int64_t experts, top_k, renormalizes;
};

// With no `query`, the input is projected already. With no `key`, `query` has the rows of all
// three.
struct BeforeAttention {
  int64_t head_dim, query_width, kv_width;
  NormPart norm, query_norm, key_norm;
  MatrixPart query, key, value;
};

struct AfterAttention {
  double residual_scale;
  MatrixPart output;
  NormPart after_attention, before_feed_forward, after_feed_forward;
  FeedForwardPart feed_forward;
};

// New rows go to position `at`, and attention sees from `first` to their end. A rotation is the
// size of its blocks, or 0 for none. Rotated keys have a balance.
struct CachePart {
  Listed keys, values, balance, mask;
  int64_t key_rotation, value_rotation, first, at, is_causal, window;
  double scale, softcap;
  char key_format[16], value_format[16];
};

struct WholeLayer {
  BeforeAttention before;
  AfterAttention after;
  CachePart cache;
  Listed cos, sin;
  int64_t tensors;  // how many are listed for it
};

template <class Part>
std::vector<Part> parts_in(const Tensor& bytes) {
  TQ_CHECK(bytes.is_cpu() && bytes.scalar_type() == ScalarType::Byte && bytes.is_contiguous() &&
               bytes.numel() > 0 && bytes.numel() % sizeof(Part) == 0,
           "parts must be contiguous bytes on the CPU, ", sizeof(Part), " each");
  std::vector<Part> parts(bytes.numel() / sizeof(Part));
  std::memcpy(parts.data(), bytes.const_data_ptr(), bytes.numel());
  return parts;
}

template <class Part>
Part part_in(const Tensor& bytes) {
  TQ_CHECK(bytes.numel() == sizeof(Part), "parts must be ", sizeof(Part), " bytes");
  return parts_in<Part>(bytes)[0];
}

inline std::string_view name_in(const char (&text)[16]) {
  return {text, strnlen(text, sizeof text)};
}

inline int64_t checked_size(int64_t size) {
  TQ_CHECK(size >= 1 && size <= kMaxFeatures, "a size must be from 1 to ", kMaxFeatures, ", got ",
           size);
  return size;
}

// Binds parts to the tensors that they name.
class Parts {
 public:
  explicit Parts(std::span<const Tensor> tensors) : tensors_(tensors) {}

  const Tensor& tensor(Listed place) const {
    TQ_CHECK(place >= 1 && place <= std::ssize(tensors_), "a part must name one of ",
             tensors_.size(), " tensors, got ", place);
    return tensors_[place - 1];
  }

  Norm norm(const NormPart& part, int64_t size) const {
    const Floats source(tensor(part.weight), "a norm's weight");
    TQ_CHECK(source.rows() == 1 && source.width() == size, "a norm's weight must hold ", size,
             " values, got ", source.rows() * source.width());
    Norm norm{std::vector<float>(size), static_cast<float>(part.epsilon)};
    active_isa().kernels.to_floats(source.data(), source.dtype, size, norm.weight.data());
    const float offset = part.offset;
    for (float& value : norm.weight) value += offset;
    return norm;
  }

  std::optional<Norm> optional_norm(const NormPart& part, int64_t size) const {
    return part.weight ? std::optional(norm(part, size)) : std::nullopt;
  }

  // Of `count` matrices, each with `columns` inputs.
  Projection projection(const MatrixPart& part, int64_t columns, int64_t count = 1) const {
    const Tensor& packed = tensor(part.packed);
    const Format& format = parse_format(name_in(part.format));
    TQ_CHECK(part.columns == columns, "a weight's in_features must be its input's width, ", columns,
             "; got ", part.columns);
    const int64_t rows = checked_size(part.rows);
    TQ_CHECK(packed.is_cpu(), "a weight must be on the CPU, got ", device_text(packed));
    const PackedWeight checked =
        format.has_row_scales
            ? check_weight<Panels>(packed, tensor(part.scales), format, rows, columns)
            : check_packed<Panels>(packed, format, rows, columns);
    TQ_CHECK(leading_count(packed.sizes(), kMatrixDims) == count, "packed must hold ", count,
             " matrices, got shape ", shape_text(packed.sizes()));
    Projection bound{{&format, bytes_of(checked.packed), nullptr, rows, columns},
                     part.is_int8 != 0};
    if (!format.has_row_scales) return bound;
    bound.scales = as_contiguous(*checked.scales);
    bound.weight.scales = static_cast<const float*>(bound.scales->const_data_ptr());
    return bound;
  }

 private:
  std::span<const Tensor> tensors_;
};

}  // namespace tq::cpu
