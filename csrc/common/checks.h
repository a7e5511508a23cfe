// Argument checks and shapes that the bindings of every back end share. Messages are built only
// on failure, since a call on a small weight costs a few microseconds in all.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/dtype.h"
#include "common/text.h"
#include "formats/formats.h"

// Raises RuntimeError in Python, with the arguments after `condition` streamed into its message.
#define TQ_CHECK(condition, ...)   \
  do {                             \
    if (!(condition)) [[unlikely]] \
      ::tq::fail(__VA_ARGS__);     \
  } while (false)

namespace tq {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::vector<int64_t>;
using ShapeView = torch::headeronly::IntHeaderOnlyArrayRef;

// Keeps products of a size and a bit count, and 32-bit row and column indices, from overflowing.
inline constexpr int64_t kMaxFeatures = int64_t{1} << 30;

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline std::string shape_text(ShapeView shape) {
  std::string text = "(";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

inline std::string device_text(const Tensor& t) {
  if (t.is_cuda()) return "cuda:" + std::to_string(t.get_device_index());
  return t.is_cpu() ? "cpu" : "another kind of device";
}

// `shape` with its last `drop` sizes replaced by `tail`.
inline Shape with_tail(ShapeView shape, size_t drop, ShapeView tail) {
  Shape result(shape.begin(), shape.end() - drop);
  result.insert(result.end(), tail.begin(), tail.end());
  return result;
}

// The product of all sizes but the last `drop`.
inline int64_t leading_count(ShapeView shape, size_t drop) {
  int64_t count = 1;
  for (size_t i = 0; i + drop < shape.size(); ++i) count *= shape[i];
  return count;
}

inline Tensor as_contiguous(const Tensor& t) {
  return t.is_contiguous() ? t : torch::stable::contiguous(t);
}

inline const Format& parse_format(std::string_view name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
  }
  std::string names;
  for (const Format& format : kFormats) names.append(names.empty() ? "" : ", ").append(format.name);
  fail("format must be one of ", names, "; got '", name, "'");
}

inline DType parse_dtype(ScalarType type, const char* argument) {
  if (type == ScalarType::Float) return DType::f32;
  if (type == ScalarType::BFloat16) return DType::bf16;
  TQ_CHECK(type == ScalarType::Half, argument, " must be float32, bfloat16 or float16, got ", type);
  return DType::f16;
}

// Whether `activations` asks for int8; `fallback` answers for None.
template <class String>
bool wants_int8(const std::optional<String>& activations, bool fallback) {
  if (!activations) return fallback;
  TQ_CHECK(*activations == "int8" || *activations == "float",
           "activations must be 'int8', 'float' or None, got '", *activations, "'");
  return *activations == "int8";
}

inline void check_features(const Format& format, int64_t out_features, int64_t in_features) {
  TQ_CHECK(out_features >= 0 && out_features <= kMaxFeatures, "out_features must be from 0 to ",
           kMaxFeatures, ", got ", out_features);
  TQ_CHECK(in_features >= 0 && in_features <= kMaxFeatures, "in_features must be from 0 to ",
           kMaxFeatures, ", got ", in_features);
  TQ_CHECK(in_features % format.block == 0, format.name, " needs in_features to be a multiple of ",
           format.block, ", got ", in_features);
}

inline void check_same_device(const Tensor& t, const char* name, const Tensor& packed) {
  TQ_CHECK(t.is_cpu() == packed.is_cpu() && t.is_cuda() == packed.is_cuda() &&
               t.get_device_index() == packed.get_device_index(),
           name, " must be on the weight's device, ", device_text(packed), "; got ",
           device_text(t));
}

// data: (..., out_features, bytes a row), in the canonical layout.
inline void check_canonical(const Tensor& data, const Format& format, int64_t in_features) {
  TQ_CHECK(data.scalar_type() == ScalarType::Byte, "data must be uint8, got ", data.scalar_type());
  TQ_CHECK(data.dim() >= 2, "data must have shape (..., out_features, bytes a row), got ",
           shape_text(data.sizes()));
  check_features(format, data.size(data.dim() - 2), in_features);
  TQ_CHECK(data.size(data.dim() - 1) == format.row_bytes(in_features), "data must have ",
           format.row_bytes(in_features), " bytes a row for ", in_features, " weights in ",
           format.name, ", got ", data.size(data.dim() - 1));
}

// packed: (..., *matrix), where `matrix` is this back end's shape for one packed weight.
inline void check_packed(const Tensor& packed, const Format& format, ShapeView matrix) {
  TQ_CHECK(packed.scalar_type() == ScalarType::Byte, "packed must be uint8, got ",
           packed.scalar_type());
  const ShapeView sizes = packed.sizes();
  TQ_CHECK(sizes.size() >= matrix.size() &&
               std::equal(matrix.begin(), matrix.end(), sizes.end() - matrix.size()),
           "packed must come from torchqkern.pack on this device: for these features in ",
           format.name, " its shape ends in ", shape_text(matrix), ", got ", shape_text(sizes));
  TQ_CHECK(packed.is_contiguous(), "packed must be contiguous");
}

// scales: (..., out_features) for FPx and (..., 0) for GGML, with packed's leading sizes.
inline void check_scales(const Tensor& scales, const Tensor& packed, size_t matrix_dims,
                         const Format& format, int64_t out_features) {
  check_same_device(scales, "scales", packed);
  TQ_CHECK(scales.scalar_type() == ScalarType::Float, "scales must be float32, got ",
           scales.scalar_type());
  const int64_t count = format.is_fpx() ? out_features : 0;
  const ShapeView sizes = scales.sizes(), outer = packed.sizes();
  TQ_CHECK(sizes.size() == outer.size() - matrix_dims + 1 && sizes.back() == count &&
               std::equal(sizes.begin(), sizes.end() - 1, outer.begin()),
           "scales must have shape ", shape_text(with_tail(outer, matrix_dims, {count})), " for ",
           format.name, ", got ", shape_text(sizes));
}

inline void check_embedding(const Tensor& ids, const Tensor& packed, size_t matrix_dims) {
  TQ_CHECK(static_cast<size_t>(packed.dim()) == matrix_dims,
           "embedding needs one weight matrix, got a packed stack of shape ",
           shape_text(packed.sizes()));
  check_same_device(ids, "ids", packed);
  const ScalarType type = ids.scalar_type();
  TQ_CHECK(type == ScalarType::Int || type == ScalarType::Long, "ids must be int32 or int64, got ",
           type);
}

// x: (..., in_features); bias: (out_features,), in x's dtype; packed: one matrix. Gives x's dtype.
inline DType check_linear(const Tensor& x, const Tensor& packed, size_t matrix_dims,
                          const std::optional<Tensor>& bias, int64_t out_features,
                          int64_t in_features) {
  check_same_device(x, "x", packed);
  TQ_CHECK(static_cast<size_t>(packed.dim()) == matrix_dims,
           "linear needs one weight matrix, got a packed stack of shape ",
           shape_text(packed.sizes()));
  TQ_CHECK(x.dim() >= 1 && x.size(x.dim() - 1) == in_features, "x must have shape (..., ",
           in_features, ") to match the weight's in_features, got ", shape_text(x.sizes()));
  const DType dtype = parse_dtype(x.scalar_type(), "x");
  if (bias) {
    check_same_device(*bias, "bias", packed);
    TQ_CHECK(bias->dim() == 1 && bias->size(0) == out_features, "bias must have shape (",
             out_features, ",), got ", shape_text(bias->sizes()));
    TQ_CHECK(bias->scalar_type() == x.scalar_type(), "bias must have x's dtype, ", x.scalar_type(),
             "; got ", bias->scalar_type());
  }
  return dtype;
}

}  // namespace tq
