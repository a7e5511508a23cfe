// The private op behind torchqkern/_weights/weighted.py: an encoder under an Objective.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "cpu/binding.h"
#include "cpu/quantize/fpx.h"

namespace tq {
namespace {

constexpr int64_t kTaskRows = 16;  // the lanes of the widest vectors

template <class T>
T* dense(const Tensor& t, const char* name, ShapeView shape) {
  const ScalarType type = std::is_same_v<T, float> ? ScalarType::Float : ScalarType::Long;
  TQ_CHECK(t.is_cpu() && t.is_contiguous() && t.scalar_type() == type && t.sizes().equals(shape),
           name, " must be a contiguous CPU tensor of ", type, " and shape ", shape_text(shape));
  return static_cast<T*>(t.mutable_data_ptr());
}

Objective check_objective(const Format& format, int64_t columns, const Tensor& importance,
                          const OptionalTensor& feedback, const OptionalTensor& order) {
  const Objective objective{
      dense<float>(importance, "importance", {columns}),
      feedback ? dense<float>(*feedback, "feedback", {columns, columns}) : nullptr,
      order ? dense<int64_t>(*order, "order", {columns}) : nullptr, columns};
  TQ_CHECK(format.is_fpx() ? !order : columns == format.block || !(feedback || order),
           "feedback and order are for one GGML block, and feedback alone for an FPx row");
  for (int64_t i = 0; i < columns; ++i) {
    TQ_CHECK(std::isnormal(objective.importance[i]) && objective.importance[i] > 0,
             "importance must be positive and finite");
    TQ_CHECK(!order || (objective.order[i] >= 0 && objective.order[i] < columns),
             "order must hold columns of the block");
  }
  return objective;
}

// Gives the canonical bytes and the scales. FPx takes the `scales` if it is given any.
std::tuple<Tensor, Tensor> encode(Tensor weight, Text format_name, Tensor importance,
                                  OptionalTensor feedback, OptionalTensor order,
                                  OptionalTensor given) {
  const Format& format = parse_format(format_name);
  TQ_CHECK(format.has_encoder(), format.name, " has no encoder");
  check_rank(weight, "weight", 2, "(out_features, in_features)");
  const int64_t rows = weight.size(0), columns = weight.size(1);
  check_features(format, rows, columns);
  float* const weights = dense<float>(weight, "weight", {rows, columns});
  const Objective objective = check_objective(format, columns, importance, feedback, order);
  TQ_CHECK(format.is_fpx() || !given, "scales are for an FPx format");
  const float* const known = given ? dense<float>(*given, "scales", {rows}) : nullptr;
  const auto fits = [&](float w) { return std::abs(w) <= format.max_weight; };
  TQ_CHECK(std::all_of(weights, weights + rows * columns, fits),
           "weight must be finite, and within the range of ", format.name);

  const int64_t row_bytes = format.row_bytes(columns);
  Tensor data = cpu::allocate({rows, row_bytes}, ScalarType::Byte);
  Tensor scales = cpu::allocate({format.is_fpx() ? rows : 0}, ScalarType::Float);
  uint8_t* const bytes = static_cast<uint8_t*>(data.mutable_data_ptr());
  float* const found = static_cast<float*>(scales.mutable_data_ptr());
  const auto encoder = cpu::active_isa().kernels.encode_weighted;
  const int64_t tasks = (rows + kTaskRows - 1) / kTaskRows;
  torch::stable::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kTaskRows, last = std::min(end * kTaskRows, rows);
    if (!format.is_fpx()) {
      return encoder(format.id, {objective, last - first, weights + first * columns,
                                 bytes + first * row_bytes});
    }
    for (int64_t i = first; i < last; ++i) {
      float* const row = weights + i * columns;
      found[i] = known ? known[i] : fit_fpx_scale(format, row, objective);
      encode_fpx_row(format, row, objective, found[i], bytes + i * row_bytes);
    }
  });
  return {data, scales};
}

}  // namespace

STABLE_TORCH_LIBRARY(_torchqkern_weighted, m) {
  m.def(
      "encode(Tensor(a!) weight, str format, Tensor importance, Tensor? feedback, Tensor? order, "
      "Tensor? scales) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(_torchqkern_weighted, CPU, m) { m.impl("encode", TORCH_BOX(&encode)); }

}  // namespace tq
