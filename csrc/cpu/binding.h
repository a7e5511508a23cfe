// What the CPU bindings share: torch's threads and allocator, and checked views of tensors.
#pragma once

#include <array>

#include "common/weight_checks.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/linear/multiplier.h"

namespace tq::cpu {

inline constexpr size_t kMatrixDims = 2;  // of a packed weight: (panels, bytes a panel)

// The Layout of common/weight_checks.h.
struct Panels {
  static constexpr int kDims = kMatrixDims;

  static constexpr std::array<int64_t, kDims> matrix(const Format& format, int64_t rows,
                                                     int64_t columns) {
    return {panel_count(rows), panel_bytes(format, columns)};
  }
};

inline Machine torch_machine() {
  const auto fork = [](void*, int workers, Threads::Body body, void* context) {
    TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, workers, 1, body, context));
  };
  return {active_isa().kernels, {static_cast<int>(torch::stable::get_num_threads()), fork}};
}

// A contiguous CPU tensor. torch::stable::new_empty would add a boxed dispatch to every call.
inline Tensor allocate(const Shape& shape, ScalarType type) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i > 1; --i) {
    strides[i - 2] = static_cast<uint64_t>(strides[i - 1]) * std::max<int64_t>(shape[i - 1], 1);
  }
  const auto dtype = torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle;
  const AOTITorchError error = aoti_torch_empty_strided(
      shape.size(), shape.data(), strides.data(), dtype, aoti_torch_device_type_cpu(), 0, &handle);
  TQ_CHECK(error == AOTI_TORCH_SUCCESS, "not enough memory for a result of shape ",
           shape_text(shape));
  Tensor tensor(handle);
  prefer_huge_pages(tensor.mutable_data_ptr(),
                    tensor.numel() * aoti_torch_dtype_element_size(dtype));
  return tensor;
}

inline const uint8_t* bytes_of(const Tensor& t) {
  return static_cast<const uint8_t*>(t.const_data_ptr());
}

// A copy of checked indices, in order. Calls reject(place, value) for one outside [first, end).
template <class Index, class Reject>
std::vector<Index> read_indices(const Tensor& t, int64_t first, int64_t end, Reject reject) {
  const Tensor dense = as_contiguous(t);
  const Indices index_at = flat_indices_of(dense);
  std::vector<Index> values(dense.numel());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t value = index_at(i);
    if (value < first || value >= end) reject(i, value);
    values[i] = value;
  }
  return values;
}

// Unless the call says otherwise, GGML formats take int8 activations.
inline bool takes_int8(const Format& format, std::optional<bool> asked) {
  return asked.value_or(!format.is_fpx());
}

// A checked weight, or the first of a stack. It keeps alive the scales that it points to.
class BoundWeight : public Weight {
 public:
  explicit BoundWeight(const PackedWeight& w)
      : Weight{&w.format, nullptr, nullptr, w.rows, w.columns}, scales_(*w.scales) {
    packed = bytes_of(w.packed);
    if (!w.format.has_row_scales) return;
    scales_ = as_contiguous(scales_);
    scales = static_cast<const float*>(scales_.const_data_ptr());
  }

  // Checks the arguments of a CPU kernel.
  BoundWeight(const Tensor& packed, const Tensor& scales, const Format& format,
              int64_t out_features, int64_t in_features)
      : BoundWeight(check_weight<Panels>(packed, scales, format, out_features, in_features)) {}

 private:
  Tensor scales_;
};

// A contiguous copy or view of an optional tensor, such as a bias.
class DenseOptional {
 public:
  explicit DenseOptional(const OptionalTensor& bias) {
    if (bias) tensor_.push_back(as_contiguous(*bias));
  }
  const void* data() const { return tensor_.empty() ? nullptr : tensor_[0].const_data_ptr(); }

 private:
  std::vector<Tensor> tensor_;  // GCC 12 warns falsely about a std::optional here
};

}  // namespace tq::cpu
