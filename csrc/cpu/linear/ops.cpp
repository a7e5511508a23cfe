// The CPU bindings of the ops on one packed weight: they allocate and call a driver.
#include "common/weight_calls.h"
#include "cpu/binding.h"
#include "cpu/linear/linear.h"
#include "cpu/linear/repack.h"

namespace tq::cpu {
namespace {

Stack stack_of(const PackedWeight& w) { return {w.format, w.matrices(), w.rows, w.columns}; }

Tensor run_pack(const PackCall& call) {
  const Tensor source = as_contiguous(call.data);
  const Tensor packed = allocate(call.result_shape, ScalarType::Byte);
  pack(torch_machine(), {call.format, call.matrices, call.rows, call.columns}, bytes_of(source),
       static_cast<uint8_t*>(packed.mutable_data_ptr()));
  return packed;
}

Tensor run_unpack(const UnpackCall& call) {
  const Tensor data = allocate(call.result_shape, ScalarType::Byte);
  unpack(torch_machine(), stack_of(call.weight), bytes_of(call.weight.packed),
         static_cast<uint8_t*>(data.mutable_data_ptr()));
  return data;
}

Tensor run_dequantize(const DequantizeCall& call) {
  const BoundWeight weight(call.weight);
  const Tensor out = allocate(call.result_shape, call.type);
  dequantize(torch_machine(), stack_of(call.weight), weight.packed, weight.scales,
             out.mutable_data_ptr(), call.dtype);
  return out;
}

Tensor run_embedding(const EmbeddingCall& call) {
  const BoundWeight weight(call.weight);
  const auto rows = read_indices<int64_t>(call.ids, 0, weight.rows, [&](int64_t, int64_t id) {
    // An IndexError, as from torch's own embedding.
    throw std::out_of_range("ids must be from 0 to " + std::to_string(weight.rows - 1) + ", got " +
                            std::to_string(id));
  });
  const Tensor out = allocate(call.result_shape, call.type);
  look_up_rows(torch_machine(), weight, rows, {out.mutable_data_ptr(), weight.columns, call.dtype});
  return out;
}

Tensor run_linear(const LinearCall& call) {
  const BoundWeight weight(call.weight);
  const Tensor x = as_contiguous(call.x);
  const DenseOptional bias(call.bias);
  const Tensor y = allocate(call.result_shape, x.scalar_type());
  linear(torch_machine(), {.layer = {weight, bias.data(), call.dtype},
                           .x = x.const_data_ptr(),
                           .y = y.mutable_data_ptr(),
                           .dtype = call.dtype,
                           .tokens = call.tokens,
                           .int8 = takes_int8(call.weight.format, call.int8)});
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("pack", kBoxed<check_pack<Panels>, run_pack>);
  m.impl("unpack", kBoxed<check_unpack<Panels>, run_unpack>);
  m.impl("dequantize", kBoxed<check_dequantize<Panels>, run_dequantize>);
  m.impl("embedding", kBoxed<check_embedding<Panels>, run_embedding>);
  m.impl("linear", kBoxed<check_linear<Panels>, run_linear>);
}

}  // namespace tq::cpu
