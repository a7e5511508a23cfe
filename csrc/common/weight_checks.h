// The checks of a quantized weight. A `Layout` says how a back end packs one: it has kDims, the
// rank of one packed matrix, and matrix(format, out_features, in_features), its shape.
#pragma once

#include "common/checks.h"
#include "formats/formats.h"

namespace tq {

// Keeps products of a size and a bit count, and 32-bit row and column indices, from overflowing.
inline constexpr int64_t kMaxFeatures = int64_t{1} << 30;

inline constexpr const char* kWeightDevice = "the weight's device";

inline const Format& parse_format(std::string_view name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
  }
  std::string names;
  for (const Format& format : kFormats) names.append(names.empty() ? "" : ", ").append(format.name);
  fail("format must be one of ", names, "; got '", name, "'");
}

inline void check_features(const Format& format, int64_t out_features, int64_t in_features) {
  TQ_CHECK(out_features >= 0 && out_features <= kMaxFeatures, "out_features must be from 0 to ",
           kMaxFeatures, ", got ", out_features);
  TQ_CHECK(in_features >= 0 && in_features <= kMaxFeatures, "in_features must be from 0 to ",
           kMaxFeatures, ", got ", in_features);
  TQ_CHECK(in_features % format.block == 0, format.name, " needs in_features to be a multiple of ",
           format.block, ", got ", in_features);
}

// Whether `activations` asks for int8. None leaves that to the back end.
inline std::optional<bool> parse_activations(const OptionalText& activations) {
  if (!activations) return std::nullopt;
  TQ_CHECK(*activations == "int8" || *activations == "float",
           "activations must be 'int8', 'float' or None, got '", *activations, "'");
  return *activations == "int8";
}

// A checked matrix, or a stack of them.
struct PackedWeight {
  const Tensor& packed;
  const Tensor* scales;  // null for unpack
  const Format& format;
  ShapeView stack;  // the leading sizes; none for one matrix
  int64_t rows;     // out_features
  int64_t columns;  // in_features

  int64_t matrices() const { return leading_count(stack, 0); }
};

template <class Layout>
PackedWeight check_packed(const Tensor& packed, const Format& format, int64_t out_features,
                          int64_t in_features) {
  check_features(format, out_features, in_features);
  TQ_CHECK(packed.scalar_type() == ScalarType::Byte, "packed must be uint8, got ",
           packed.scalar_type());
  const auto matrix = Layout::matrix(format, out_features, in_features);
  const ShapeView sizes = packed.sizes();
  TQ_CHECK(sizes.size() >= Layout::kDims &&
               std::equal(matrix.begin(), matrix.end(), sizes.end() - Layout::kDims),
           "packed must come from torchqkern.pack on this device: for these features in ",
           format.name, " its shape ends in ", shape_text(matrix), ", got ", shape_text(sizes));
  TQ_CHECK(packed.is_contiguous(), "packed must be contiguous");
  return {packed,       nullptr,    format, {sizes.data(), sizes.size() - Layout::kDims},
          out_features, in_features};
}

// scales: (..., out_features), or (..., 0) for a format with none, with packed's leading sizes.
template <class Layout>
PackedWeight check_weight(const Tensor& packed, const Tensor& scales, const Format& format,
                          int64_t out_features, int64_t in_features) {
  SameDevice(packed, kWeightDevice)(scales, "scales");
  PackedWeight weight = check_packed<Layout>(packed, format, out_features, in_features);
  TQ_CHECK(scales.scalar_type() == ScalarType::Float, "scales must be float32, got ",
           scales.scalar_type());
  const int64_t count = format.has_row_scales ? out_features : 0;
  const ShapeView sizes = scales.sizes(), stack = weight.stack;
  TQ_CHECK(sizes.size() == stack.size() + 1 && sizes.back() == count &&
               std::equal(stack.begin(), stack.end(), sizes.begin()),
           "scales must have shape ", shape_text(with_tail(stack, 0, {count})), " for ",
           format.name, ", got ", shape_text(sizes));
  weight.scales = &scales;
  return weight;
}

inline void check_one_matrix(const PackedWeight& weight, const char* op) {
  TQ_CHECK(weight.stack.empty(), op, " needs one weight matrix, got a packed stack of shape ",
           shape_text(weight.packed.sizes()));
}

inline void check_bias_dtype(const Tensor& bias, const char* name, const Tensor& x) {
  TQ_CHECK(bias.scalar_type() == x.scalar_type(), name, " must have x's dtype, ", x.scalar_type(),
           "; got ", bias.scalar_type());
}

}  // namespace tq
