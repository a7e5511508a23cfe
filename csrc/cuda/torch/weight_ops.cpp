// The CUDA bindings of the ops on one packed weight: they check, allocate and queue.
#include "cuda/linear/ops.h"
#include "cuda/torch/binding.h"

namespace tq::cuda {
namespace {

Tensor pack_op(const Tensor& data, const Text& format_name, int64_t in_features) {
  const Format& format = parse_format(format_name);
  check_canonical(data, format, in_features);
  const WeightShape shape =
      weight_shape(format, leading_count(data.sizes(), 2), data.size(data.dim() - 2), in_features);
  Call call(data);
  const Tensor packed =
      call.result(with_tail(data.sizes(), 2, packed_matrix(shape)), ScalarType::Byte);
  pack(call.queue(), shape, static_cast<const uint8_t*>(call.dense(data)), write(packed));
  return packed;
}

Tensor unpack_op(const Tensor& packed, const Text& format, int64_t out_features,
                 int64_t in_features) {
  const WeightShape shape = check_packed_weight(packed, format, out_features, in_features);
  const Call call(packed);
  const Tensor data = call.result(
      with_tail(packed.sizes(), kMatrixDims, {out_features, shape.format.row_bytes(in_features)}),
      ScalarType::Byte);
  unpack(call.queue(), shape, read(packed), write(data));
  return data;
}

Tensor dequantize_op(const Tensor& packed, const Tensor& scales, const Text& format,
                     int64_t out_features, int64_t in_features, ScalarType type) {
  const WeightShape shape = check_weight(packed, scales, format, out_features, in_features);
  const DType dtype = parse_dtype(type, "dtype");
  Call call(packed);
  const Tensor out =
      call.result(with_tail(packed.sizes(), kMatrixDims, {out_features, in_features}), type);
  decode_rows(call.queue(), call.weight(shape, packed, scales), {}, shape.matrices * shape.rows,
              dtype, write(out));
  return out;
}

Tensor embedding_op(const Tensor& ids, const Tensor& packed, const Tensor& scales,
                    const Text& format, int64_t out_features, int64_t in_features,
                    ScalarType type) {
  const WeightShape shape = check_weight(packed, scales, format, out_features, in_features);
  check_embedding(ids, packed, kMatrixDims);
  const DType dtype = parse_dtype(type, "dtype");
  Call call(packed);
  const Tensor out = call.result(with_tail(ids.sizes(), 0, {in_features}), type);
  decode_rows(call.queue(), call.weight(shape, packed, scales), call.flat_indices(ids), ids.numel(),
              dtype, write(out));
  return out;
}

Tensor linear_op(const Tensor& x, const Tensor& packed, const Tensor& scales,
                 const std::optional<Tensor>& bias, const Text& format, int64_t out_features,
                 int64_t in_features, const std::optional<Text>& activations) {
  check_same_device(x, "x", packed);
  const WeightShape shape = check_weight(packed, scales, format, out_features, in_features);
  const DType dtype = check_linear(x, packed, kMatrixDims, bias, out_features, in_features);
  const bool int8 = wants_int8(activations, false);
  const int64_t tokens = leading_count(x.sizes(), 1);
  TQ_CHECK(tokens <= kMaxTokens, "x may have up to ", kMaxTokens, " rows, got ", tokens);

  Call call(packed);
  const Tensor y = call.result(with_tail(x.sizes(), 1, {out_features}), x.scalar_type());
  linear(call.queue(), call,
         {call.weight(shape, packed, scales), call.dense(bias), call.dense(x), write(y),
          int(tokens), dtype, int8});
  return y;
}

}  // namespace

TQ_CUDA_KERNELS(m) {
  m.impl("pack", TORCH_BOX(&pack_op));
  m.impl("unpack", TORCH_BOX(&unpack_op));
  m.impl("dequantize", TORCH_BOX(&dequantize_op));
  m.impl("embedding", TORCH_BOX(&embedding_op));
  m.impl("linear", TORCH_BOX(&linear_op));
}

}  // namespace tq::cuda
