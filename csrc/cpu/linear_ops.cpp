// The CPU bindings of pack, unpack, dequantize and linear: they check, allocate and call a driver.
#include <torch/csrc/stable/library.h>

#include "cpu/binding.h"
#include "cpu/linear.h"
#include "cpu/repack.h"

namespace tq::cpu {
namespace {

Tensor pack_op(const Tensor& data, const Text& format_name, int64_t in_features) {
  const Format& format = parse_format(format_name);
  check_canonical(data, format, in_features);
  const int64_t rows = data.size(data.dim() - 2);
  const Tensor source = as_contiguous(data);
  const Tensor packed =
      allocate(with_tail(data.sizes(), 2, {panel_count(rows), panel_bytes(format, in_features)}),
               ScalarType::Byte);
  pack(torch_machine(), {format, leading_count(data.sizes(), 2), rows, in_features},
       bytes_of(source), static_cast<uint8_t*>(packed.mutable_data_ptr()));
  return packed;
}

Tensor unpack_op(const Tensor& packed, const Text& format_name, int64_t out_features,
                 int64_t in_features) {
  const Format& format = parse_format(format_name);
  check_cpu_packed(packed, format, out_features, in_features);
  const Stack stack{format, leading_count(packed.sizes(), kMatrixDims), out_features, in_features};
  const Tensor data = allocate(
      with_tail(packed.sizes(), kMatrixDims, {out_features, format.row_bytes(in_features)}),
      ScalarType::Byte);
  unpack(torch_machine(), stack, bytes_of(packed), static_cast<uint8_t*>(data.mutable_data_ptr()));
  return data;
}

Tensor dequantize_op(const Tensor& packed, const Tensor& scales, const Text& format_name,
                     int64_t out_features, int64_t in_features, ScalarType type) {
  const Format& format = parse_format(format_name);
  const BoundWeight weight(packed, scales, format, out_features, in_features);
  const DType dtype = parse_dtype(type, "dtype");
  const Stack stack{format, leading_count(packed.sizes(), kMatrixDims), out_features, in_features};
  const Tensor out =
      allocate(with_tail(packed.sizes(), kMatrixDims, {out_features, in_features}), type);
  dequantize(torch_machine(), stack, weight.packed, weight.scales, out.mutable_data_ptr(), dtype);
  return out;
}

Tensor linear_op(const Tensor& x, const Tensor& packed, const Tensor& scales,
                 const std::optional<Tensor>& bias, const Text& format_name, int64_t out_features,
                 int64_t in_features, const std::optional<Text>& activations) {
  const Format& format = parse_format(format_name);
  const BoundWeight weight(packed, scales, format, out_features, in_features);
  const DType dtype = check_linear(x, packed, kMatrixDims, bias, out_features, in_features);
  const bool int8 = wants_int8(activations, !format.is_fpx());

  const Tensor dense_x = as_contiguous(x);
  const DenseBias dense_bias(bias);
  const ShapeView shape = x.sizes();
  const Tensor y = allocate(with_tail(shape, 1, {out_features}), x.scalar_type());
  linear(torch_machine(), {.layer = {weight, dense_bias.data(), dtype},
                           .x = dense_x.const_data_ptr(),
                           .y = y.mutable_data_ptr(),
                           .dtype = dtype,
                           .tokens = leading_count(shape, 1),
                           .int8 = int8});
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("pack", TORCH_BOX(&pack_op));
  m.impl("unpack", TORCH_BOX(&unpack_op));
  m.impl("dequantize", TORCH_BOX(&dequantize_op));
  m.impl("linear", TORCH_BOX(&linear_op));
}

}  // namespace tq::cpu
