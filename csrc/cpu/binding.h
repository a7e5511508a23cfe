// What the CPU bindings share: torch's threads and allocator, and checked views of tensors.
#pragma once

#include "common/checks.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/linear/multiplier.h"

namespace tq::cpu {

inline constexpr size_t kMatrixDims = 2;  // of a packed weight: (panels, bytes a panel)

inline Machine torch_machine() {
  const auto fork = [](int workers, Threads::Body body, void* context) {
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

inline void check_cpu_packed(const Tensor& packed, const Format& format, int64_t out_features,
                             int64_t in_features) {
  check_features(format, out_features, in_features);
  TQ_CHECK(packed.is_cpu(), "packed must be on the CPU with the other tensors, got ",
           device_text(packed));
  check_packed(packed, format, {panel_count(out_features), panel_bytes(format, in_features)});
}

// A checked weight, or the first of a stack. It keeps alive the memory that it points to.
class BoundWeight : public Weight {
 public:
  BoundWeight(const Tensor& packed, const Tensor& scales, const Format& format,
              int64_t out_features, int64_t in_features)
      : Weight{&format, nullptr, nullptr, out_features, in_features}, scales_(scales) {
    check_cpu_packed(packed, format, out_features, in_features);
    check_scales(scales, packed, kMatrixDims, format, out_features);
    this->packed = bytes_of(packed);
    if (!format.is_fpx()) return;
    scales_ = as_contiguous(scales);
    this->scales = static_cast<const float*>(scales_.const_data_ptr());
  }

 private:
  Tensor scales_;
};

// A contiguous copy or view of an optional bias.
class DenseBias {
 public:
  explicit DenseBias(const std::optional<Tensor>& bias) {
    if (bias) tensor_.push_back(as_contiguous(*bias));
  }
  const void* data() const { return tensor_.empty() ? nullptr : tensor_[0].const_data_ptr(); }

 private:
  std::vector<Tensor> tensor_;  // GCC 12 warns falsely about a std::optional here
};

}  // namespace tq::cpu
