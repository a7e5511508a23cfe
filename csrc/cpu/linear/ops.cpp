// The CPU bindings of the ops on one packed weight: they check, allocate and call a driver.
#include <torch/csrc/stable/library.h>

#include "cpu/binding.h"
#include "cpu/linear/linear.h"
#include "cpu/linear/repack.h"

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

std::vector<int64_t> read_row_ids(const Tensor& ids, int64_t rows) {
  const ScalarType type = ids.scalar_type();
  const Tensor dense = as_contiguous(ids);
  const void* data = dense.const_data_ptr();
  std::vector<int64_t> values(dense.numel());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = type == ScalarType::Int ? static_cast<const int32_t*>(data)[i]
                                        : static_cast<const int64_t*>(data)[i];
    if (values[i] < 0 || values[i] >= rows) {  // an IndexError, as from torch's own embedding
      throw std::out_of_range("ids must be from 0 to " + std::to_string(rows - 1) + ", got " +
                              std::to_string(values[i]));
    }
  }
  return values;
}

Tensor embedding_op(const Tensor& ids, const Tensor& packed, const Tensor& scales,
                    const Text& format_name, int64_t out_features, int64_t in_features,
                    ScalarType type) {
  const BoundWeight weight(packed, scales, parse_format(format_name), out_features, in_features);
  check_embedding(ids, packed, kMatrixDims);
  const DType dtype = parse_dtype(type, "dtype");
  const std::vector<int64_t> rows = read_row_ids(ids, out_features);
  const Tensor out = allocate(with_tail(ids.sizes(), 0, {in_features}), type);
  look_up_rows(torch_machine(), weight, rows, {out.mutable_data_ptr(), in_features, dtype});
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
  m.impl("embedding", TORCH_BOX(&embedding_op));
  m.impl("linear", TORCH_BOX(&linear_op));
}

}  // namespace tq::cpu
