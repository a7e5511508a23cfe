// torch.ops.torchqkern.quantize
#include <cmath>
#include <mutex>
#include <tuple>

#include "common/weight_calls.h"
#include "cpu/binding.h"
#include "cpu/quantize/quantizer.h"

namespace tq {
namespace {

[[noreturn]] void reject(const BadWeight& bad, ShapeView shape, const Format& format) {
  Shape position(shape.size());
  int64_t rest = bad.index;
  for (size_t d = shape.size(); d-- > 0; rest /= shape[d]) position[d] = rest % shape[d];
  const std::string where = " at index " + shape_text(position);
  TQ_CHECK(!std::isnan(bad.value), "weight must be finite, got NaN", where);
  TQ_CHECK(!std::isinf(bad.value), "weight must be finite, got ", bad.value, where);
  std::string unlimited;
  for (const Format& other : kFormats) {
    if (!other.is_fpx() && other.max_weight == FLT_MAX)
      unlimited.append(other.name).append(" and ");
  }
  fail("weight is too large for the FP16 scales of ", format.name,
       ", which takes magnitudes up to ", static_cast<int64_t>(format.max_weight), ": got ",
       bad.value, where, "; ", unlimited, "the FPx formats take any finite weight");
}

std::tuple<Tensor, Tensor> run_quantize(const QuantizeCall& call) {
  const Tensor& weight = call.weight;
  const Format& format = call.format;
  const ShapeView shape = weight.sizes();
  Tensor data =
      cpu::allocate(with_tail(shape, 1, {format.row_bytes(call.columns)}), ScalarType::Byte);
  Tensor scales =
      cpu::allocate(with_tail(shape, 2, {format.is_fpx() ? call.rows : 0}), ScalarType::Float);
  const WeightView view{weight.const_data_ptr(), call.dtype, static_cast<int>(shape.size()),
                        shape.data(), weight.strides().data()};
  const Quantizer quantizer(format, cpu::active_isa().kernels.encode_blocks, view,
                            static_cast<uint8_t*>(data.mutable_data_ptr()),
                            static_cast<float*>(scales.mutable_data_ptr()));

  std::mutex mutex;
  std::optional<BadWeight> first_bad;
  torch::stable::parallel_for(0, quantizer.tasks(), 1, [&](int64_t begin, int64_t end) {
    if (const std::optional<BadWeight> bad = quantizer.run(begin, end)) {
      const std::lock_guard lock(mutex);
      if (!first_bad || bad->index < first_bad->index) first_bad = bad;
    }
  });
  if (first_bad) reject(*first_bad, shape, format);
  return {data, scales};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("quantize", kBoxed<check_quantize, run_quantize>);
}

}  // namespace tq
