// Reads a decoder layer's weights and settings, in the order that torchqkern/hf/decoder/parts.py
// lists them. Three flat arguments cost less to pass than fifty named ones. Every read is checked.
#pragma once

#include <span>
#include <utility>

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
  BoundWeight weight;
  bool int8;

  Experts experts() const { return {weight, int8}; }
};

class Parts {
 public:
  // `settings` is float64, and `formats` has a space after each name.
  Parts(const std::vector<Tensor>& tensors, const Tensor& settings, std::string_view formats)
      : tensors_(tensors), formats_(formats) {
    TQ_CHECK(settings.is_cpu() && settings.scalar_type() == ScalarType::Double &&
                 settings.is_contiguous(),
             "settings must be contiguous float64 on the CPU");
    settings_ = {static_cast<const double*>(settings.const_data_ptr()),
                 static_cast<size_t>(settings.numel())};
  }

  const Tensor& tensor() {
    TQ_CHECK(!tensors_.empty(), "tensors has too few entries");
    return *std::exchange(tensors_, tensors_.subspan(1)).data();
  }

  double number() {
    TQ_CHECK(!settings_.empty(), "settings has too few entries");
    return std::exchange(settings_, settings_.subspan(1)).front();
  }

  bool flag() { return number() != 0; }

  int64_t size() {
    const double value = number();
    TQ_CHECK(value >= 1 && value <= kMaxFeatures, "a size must be from 1 to ", kMaxFeatures,
             ", got ", value);
    return static_cast<int64_t>(value);
  }

  Norm norm(int64_t size) {
    const Floats source(tensor(), "a norm's weight");
    TQ_CHECK(source.rows() == 1 && source.width() == size, "a norm's weight must hold ", size,
             " values, got ", source.rows() * source.width());
    Norm norm{std::vector<float>(size), static_cast<float>(number())};
    active_isa().kernels.to_floats(source.data(), source.dtype, size, norm.weight.data());
    const float offset = number();
    for (float& value : norm.weight) value += offset;
    return norm;
  }

  std::optional<Norm> optional_norm(int64_t size) {
    return flag() ? std::optional(norm(size)) : std::nullopt;
  }

  // Of `count` matrices, each with `columns` inputs.
  Projection projection(int64_t columns, int64_t count = 1) {
    const Tensor &packed = tensor(), &scales = tensor();
    const size_t end = formats_.find(' ');
    TQ_CHECK(end != formats_.npos, "formats has too few entries");
    const Format& format = parse_format(formats_.substr(0, end));
    formats_.remove_prefix(end + 1);
    const int64_t rows = size(), its_columns = size();
    TQ_CHECK(its_columns == columns, "a weight's in_features must be its input's width, ", columns,
             "; got ", its_columns);
    BoundWeight weight(packed, scales, format, rows, columns);
    TQ_CHECK(leading_count(packed.sizes(), kMatrixDims) == count, "packed must hold ", count,
             " matrices, got shape ", shape_text(packed.sizes()));
    return {std::move(weight), flag()};
  }

 private:
  std::span<const Tensor> tensors_;
  std::span<const double> settings_;
  std::string_view formats_;
};

}  // namespace tq::cpu
