// The calls of the ops on one weight; see checks.h.
#pragma once

#include "common/weight_checks.h"

namespace tq {

struct QuantizeCall {
  const Tensor& weight;  // (..., rows, columns), with any strides
  const Format& format;
  DType dtype;
  int64_t rows, columns;
};

inline QuantizeCall check_quantize(const Tensor& weight, const Text& format_name) {
  const Format& format = parse_format(format_name);
  TQ_CHECK(format.has_encoder(), format.name,
           " has no encoder, so it can only be read from existing blocks, such as a GGUF file's; "
           "torchqkern.info() lists the formats that have one");
  const DType dtype = parse_dtype(weight.scalar_type(), "weight");
  const ShapeView shape = weight.sizes();
  TQ_CHECK(shape.size() >= 2, "weight must have shape (..., out_features, in_features), got ",
           shape_text(shape));
  check_features(format, shape.end()[-2], shape.back());
  return {weight, format, dtype, shape.end()[-2], shape.back()};
}

struct PackCall {
  const Tensor& data;  // (..., rows, bytes a row), in the canonical layout
  const Format& format;
  int64_t matrices, rows, columns;
  Shape result_shape;
};

template <class Layout>
PackCall check_pack(const Tensor& data, const Text& format_name, int64_t in_features) {
  const Format& format = parse_format(format_name);
  TQ_CHECK(data.scalar_type() == ScalarType::Byte, "data must be uint8, got ", data.scalar_type());
  const ShapeView shape = data.sizes();
  TQ_CHECK(shape.size() >= 2, "data must have shape (..., out_features, bytes a row), got ",
           shape_text(shape));
  const int64_t rows = shape.end()[-2];
  check_features(format, rows, in_features);
  TQ_CHECK(shape.back() == format.row_bytes(in_features), "data must have ",
           format.row_bytes(in_features), " bytes a row for ", in_features, " weights in ",
           format.name, ", got ", shape.back());
  return {data, format,      leading_count(shape, 2),
          rows, in_features, with_tail(shape, 2, Layout::matrix(format, rows, in_features))};
}

struct UnpackCall {
  PackedWeight weight;
  Shape result_shape;
};

template <class Layout>
UnpackCall check_unpack(const Tensor& packed, const Text& format, int64_t out_features,
                        int64_t in_features) {
  const PackedWeight weight =
      check_packed<Layout>(packed, parse_format(format), out_features, in_features);
  return {weight, with_tail(weight.stack, 0, {out_features, weight.format.row_bytes(in_features)})};
}

struct DequantizeCall {
  PackedWeight weight;
  ScalarType type;
  DType dtype;
  Shape result_shape;
};

template <class Layout>
DequantizeCall check_dequantize(const Tensor& packed, const Tensor& scales, const Text& format,
                                int64_t out_features, int64_t in_features, ScalarType type) {
  const PackedWeight weight =
      check_weight<Layout>(packed, scales, parse_format(format), out_features, in_features);
  return {weight, type, parse_dtype(type, "dtype"),
          with_tail(weight.stack, 0, {out_features, in_features})};
}

struct EmbeddingCall {
  const Tensor& ids;
  PackedWeight weight;
  ScalarType type;
  DType dtype;
  Shape result_shape;
};

template <class Layout>
EmbeddingCall check_embedding(const Tensor& ids, const Tensor& packed, const Tensor& scales,
                              const Text& format, int64_t out_features, int64_t in_features,
                              ScalarType type) {
  SameDevice(packed, kWeightDevice)(ids, "ids");
  const PackedWeight weight =
      check_weight<Layout>(packed, scales, parse_format(format), out_features, in_features);
  check_one_matrix(weight, "embedding");
  check_index_dtype(ids, "ids");
  return {ids, weight, type, parse_dtype(type, "dtype"), with_tail(ids.sizes(), 0, {in_features})};
}

struct LinearCall {
  const Tensor& x;  // (..., columns)
  PackedWeight weight;
  const OptionalTensor& bias;  // (rows,)
  DType dtype;                 // of x and bias
  std::optional<bool> int8;
  int64_t tokens;
  Shape result_shape;
};

template <class Layout>
LinearCall check_linear(const Tensor& x, const Tensor& packed, const Tensor& scales,
                        const OptionalTensor& bias, const Text& format, int64_t out_features,
                        int64_t in_features, const OptionalText& activations) {
  const SameDevice check_device(packed, kWeightDevice);
  check_device(x, "x");
  check_device(bias, "bias");
  const PackedWeight weight =
      check_weight<Layout>(packed, scales, parse_format(format), out_features, in_features);
  check_one_matrix(weight, "linear");
  const ShapeView shape = x.sizes();
  TQ_CHECK(!shape.empty() && shape.back() == in_features, "x must have shape (..., ", in_features,
           ") to match the weight's in_features, got ", shape_text(shape));
  const DType dtype = parse_dtype(x.scalar_type(), "x");
  if (bias) {
    TQ_CHECK(bias->dim() == 1 && bias->size(0) == out_features, "bias must have shape (",
             out_features, ",), got ", shape_text(bias->sizes()));
    check_bias_dtype(*bias, "bias", x);
  }
  return {x,
          weight,
          bias,
          dtype,
          parse_activations(activations),
          leading_count(shape, 1),
          with_tail(shape, 1, {out_features})};
}

}  // namespace tq
