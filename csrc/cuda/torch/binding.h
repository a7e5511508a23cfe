// What the CUDA bindings share: checked views of tensors, and scratch memory.
#pragma once

#include "cuda/indices.h"
#include "cuda/linear/weight.h"
#include "cuda/scratch.h"
#include "cuda/torch/platform.h"

namespace tq::cuda {

inline constexpr size_t kMatrixDims = 3;  // of a packed weight: (strips, tiles, bytes a tile)

template <class T = uint8_t>
const T* read(const Tensor& t) {
  return static_cast<const T*>(t.const_data_ptr());
}

template <class T = uint8_t>
T* write(const Tensor& t) {
  return static_cast<T*>(t.mutable_data_ptr());
}

// For checked indices of rank 1 or 2.
inline Indices indices_of(const Tensor& t) {
  return {read(t), t.scalar_type() == ScalarType::Long, {t.strides().front(), t.strides().back()}};
}

// The tensors that one call makes or copies, on its device. They go back to torch's allocator while
// the kernels are still queued, which is safe since it hands them only to later work on the stream.
class Call : public Scratch {
 public:
  explicit Call(const Tensor& t) : like_(t), on_(t) {}

  const Queue& queue() const { return on_.queue; }
  Tensor result(const Shape& shape, ScalarType type) const {
    return cuda::allocate(like_, shape, type);
  }

  // The data of `t`, or of a contiguous copy.
  const void* dense(const Tensor& t) { return read(copies_.emplace_back(as_contiguous(t))); }
  const void* dense(const std::optional<Tensor>& t) { return t ? dense(*t) : nullptr; }
  Indices flat_indices(const Tensor& t) { return {dense(t), t.scalar_type() == ScalarType::Long}; }

  Weight weight(const WeightShape& shape, const Tensor& packed, const Tensor& scales) {
    return {shape, read(packed),
            shape.format.is_fpx() ? static_cast<const float*>(dense(scales)) : nullptr};
  }

  void release() override { scratch_.clear(); }
  int64_t budget() const override { return scratch_budget(); }

 private:
  void* allocate(int64_t bytes) override {
    return write(scratch_.emplace_back(result({bytes}, ScalarType::Byte)));
  }

  Tensor like_;
  OnDeviceOf on_;
  std::vector<Tensor> copies_, scratch_;
};

inline WeightShape weight_shape(const Format& format, int64_t matrices, int64_t out_features,
                                int64_t in_features) {
  check_features(format, out_features, in_features);
  return {format, matrices, int(out_features), int(in_features)};
}

inline Shape packed_matrix(const WeightShape& shape) {
  return {shape.row_tiles(), shape.column_tiles(), tile_bytes(shape.format).stored()};
}

inline WeightShape check_packed_weight(const Tensor& packed, const Text& format,
                                       int64_t out_features, int64_t in_features) {
  TQ_CHECK(is_on_gpu(packed), "packed is on ", device_text(packed),
           " and another argument on a GPU; move the weight, or its module, with .to(). Experts "
           "that are to stay behind need QuantExperts.keep_on_cpu");
  const WeightShape shape = weight_shape(
      parse_format(format), leading_count(packed.sizes(), kMatrixDims), out_features, in_features);
  check_packed(packed, shape.format, packed_matrix(shape));
  TQ_CHECK(reinterpret_cast<uintptr_t>(read(packed)) % kAlignment == 0,
           "packed must start at a multiple of ", kAlignment, " bytes; clone it");
  return shape;
}

inline WeightShape check_weight(const Tensor& packed, const Tensor& scales, const Text& format,
                                int64_t out_features, int64_t in_features) {
  const WeightShape shape = check_packed_weight(packed, format, out_features, in_features);
  check_scales(scales, packed, kMatrixDims, shape.format, out_features);
  return shape;
}

}  // namespace tq::cuda
