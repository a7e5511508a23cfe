// What the CUDA bindings share: views of tensors, and scratch memory.
#pragma once

#include "common/weight_checks.h"
#include "cuda/scratch.h"
#include "cuda/torch/layout.h"
#include "cuda/torch/platform.h"

namespace tq::cuda {

template <class T = uint8_t>
const T* read(const Tensor& t) {
  return static_cast<const T*>(t.const_data_ptr());
}

template <class T = uint8_t>
T* write(const Tensor& t) {
  return static_cast<T*>(t.mutable_data_ptr());
}

inline WeightShape shape_of(const PackedWeight& w) {
  return {w.format, w.matrices(), int(w.rows), int(w.columns)};
}

inline const uint8_t* tiles_of(const PackedWeight& w) {
  TQ_CHECK(reinterpret_cast<uintptr_t>(read(w.packed)) % kAlignment == 0,
           "packed must start at a multiple of ", kAlignment, " bytes; clone it");
  return read(w.packed);
}

// The tensors that one call makes or copies, on its device. They go back to torch's allocator while
// the kernels are still queued, which is safe since it hands them only to later work on the stream.
class Workspace : public Scratch {
 public:
  explicit Workspace(const Tensor& t) : like_(t), on_(t) {}

  const Queue& queue() const { return on_.queue; }
  Tensor result(const Shape& shape, ScalarType type) const {
    return cuda::allocate(like_, shape, type);
  }

  // The data of `t`, or of a contiguous copy.
  const void* dense(const Tensor& t) { return read(copies_.emplace_back(as_contiguous(t))); }
  const void* dense(const OptionalTensor& t) { return t ? dense(*t) : nullptr; }
  Indices flat_indices(const Tensor& t) {
    return flat_indices_of(copies_.emplace_back(as_contiguous(t)));
  }

  // `t`, or a copy if the numbers of a row are not adjacent.
  Tensor dense_rows(const Tensor& t) { return copies_.emplace_back(with_dense_rows(t)); }

  Weight weight(const PackedWeight& w) {
    return {shape_of(w), tiles_of(w),
            w.format.has_row_scales ? static_cast<const float*>(dense(*w.scales)) : nullptr};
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

}  // namespace tq::cuda
