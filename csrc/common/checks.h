// What the argument checks of all ops are made of.
//
// Each op has one function in a *_calls.h. It takes the schema's arguments, checks all that needs
// no tensor's contents, and gives them back parsed, by reference, as a call for a back end to run.
// Metal and the fake kernels use the same functions, through cpu/check_ops.cpp. Messages are built
// only on failure, since a call on a small weight costs a few microseconds in all.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/dtype.h"
#include "common/indices.h"
#include "common/text.h"

// Raises RuntimeError in Python, with the arguments after `condition` streamed into its message.
#define TQ_CHECK(condition, ...)   \
  do {                             \
    if (!(condition)) [[unlikely]] \
      ::tq::fail(__VA_ARGS__);     \
  } while (false)

namespace tq {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalText = std::optional<Text>;
using Shape = std::vector<int64_t>;
using ShapeView = torch::headeronly::IntHeaderOnlyArrayRef;

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline std::string shape_text(ShapeView shape) {
  std::string text = "(";
  for (size_t i = 0; i < shape.size(); ++i) text += (i ? ", " : "") + std::to_string(shape[i]);
  return text + (shape.size() == 1 ? ",)" : ")");
}

inline std::string device_text(const Tensor& t) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(t.get(), &type));
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  if (type == aoti_torch_device_type_meta()) return "meta";
  const std::string index = std::to_string(t.get_device_index());
  if (type == aoti_torch_device_type_cuda()) return "cuda:" + index;
  return type == aoti_torch_device_type_mps() ? "mps:" + index : "another kind of device";
}

// `shape` with its last `drop` sizes replaced by `tail`.
inline Shape with_tail(ShapeView shape, size_t drop, ShapeView tail) {
  Shape result(shape.begin(), shape.end() - drop);
  result.insert(result.end(), tail.begin(), tail.end());
  return result;
}

// The product of all sizes but the last `drop`.
inline int64_t leading_count(ShapeView shape, size_t drop) {
  int64_t count = 1;
  for (size_t i = 0; i + drop < shape.size(); ++i) count *= shape[i];
  return count;
}

inline Tensor as_contiguous(const Tensor& t) {
  return t.is_contiguous() ? t : torch::stable::contiguous(t);
}

// `t`, or a copy if the numbers of a row are not adjacent.
inline Tensor with_dense_rows(const Tensor& t) {
  return t.strides().back() == 1 || t.sizes().back() == 1 ? t : torch::stable::contiguous(t);
}

inline int64_t byte_stride(const Tensor& t, int64_t dim) {
  return t.stride(dim) * static_cast<int64_t>(t.element_size());
}

inline DType parse_dtype(ScalarType type, const char* argument) {
  if (type == ScalarType::Float) return DType::f32;
  if (type == ScalarType::BFloat16) return DType::bf16;
  TQ_CHECK(type == ScalarType::Half, argument, " must be float32, bfloat16 or float16, got ", type);
  return DType::f16;
}

// For checked indices of rank 1 or 2.
inline Indices indices_of(const Tensor& t) {
  return {t.const_data_ptr(),
          t.scalar_type() == ScalarType::Long,
          {t.strides().front(), t.strides().back()}};
}

// For checked, contiguous indices of any rank.
inline Indices flat_indices_of(const Tensor& t) {
  return {t.const_data_ptr(), t.scalar_type() == ScalarType::Long};
}

inline void check_rank(const Tensor& t, const char* name, int64_t rank, const char* shape) {
  TQ_CHECK(t.dim() == rank, name, " must have shape ", shape, ", got ", shape_text(t.sizes()));
}

inline void check_shape(const Tensor& t, const char* name, ShapeView shape, const char* meaning) {
  TQ_CHECK(t.sizes().equals(shape), name, " must have shape ", meaning, " = ", shape_text(shape),
           ", got ", shape_text(t.sizes()));
}

inline void check_index_dtype(const Tensor& t, const char* name) {
  const ScalarType type = t.scalar_type();
  TQ_CHECK(type == ScalarType::Int || type == ScalarType::Long, name,
           " must be int32 or int64, got ", type);
}

// Checks that tensors are on the device of `home`, which messages call `place`. The dispatcher
// chose the back end by one of them, so then all are on its kind of device.
class SameDevice {
 public:
  SameDevice(const Tensor& home, const char* place, const char* advice = "")
      : home_(home), device_(device_of(home)), place_(place), advice_(advice) {}

  void operator()(const Tensor& t, const char* name) const {
    TQ_CHECK(device_of(t) == device_, name, " must be on ", place_, ", ", device_text(home_),
             "; got ", device_text(t), advice_);
  }
  void operator()(const OptionalTensor& t, const char* name) const {
    if (t) (*this)(*t, name);
  }

 private:
  static std::pair<int32_t, int32_t> device_of(const Tensor& t) {
    int32_t type;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(t.get(), &type));
    return {type, t.get_device_index()};
  }

  const Tensor& home_;
  const std::pair<int32_t, int32_t> device_;
  const char *place_, *advice_;
};

template <auto Check, auto Run>
struct Checked;

// A function of the op's arguments that gives Run(Check(arguments)).
template <class Call, class... Arguments, Call (*Check)(Arguments...), auto Run>
struct Checked<Check, Run> {
  static std::invoke_result_t<decltype(Run), Call> call(Arguments... arguments) {
    return Run(Check(arguments...));
  }
};

// The same, as the dispatcher takes it.
template <auto Check, auto Run>
inline constexpr auto kBoxed = TORCH_BOX((&Checked<Check, Run>::call));

}  // namespace tq
