// Moves activations between their own type and FP32.
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

template <DType kType>
inline constexpr int kSize = kType == DType::f32 ? 4 : 2;

// To nearest even. A NaN stays one, which the carry alone would not ensure.
TQ_INLINE Shorts to_bfloats(F32 v) {
  const U32 rounded = (U32(v) + 0x7fff + (U32(v) >> 16 & 1)) >> 16;
  return low_shorts(v == v ? rounded : U32{} + 0x7fc0);
}

// The first `count` lanes from memory, and zeros after them.
template <DType kType = DType::f32>
TQ_INLINE F32 load_floats(const void* source, int count) {
  uint8_t partial[kVectorBytes];
  if (count < kLanes) {
    store(partial, U8{});
    source = __builtin_memcpy(partial, source, count * kSize<kType>);
  }
  if constexpr (kType == DType::f32) return load<F32>(source);
  if constexpr (kType == DType::bf16) return F32(widen(load<Shorts>(source)) << 16);
  if constexpr (kType == DType::f16) return from_halves(load<Shorts>(source));
}

template <DType kType = DType::f32>
TQ_INLINE void store_floats(void* destination, F32 v, int count) {
  uint8_t partial[kVectorBytes];
  void* out = count < kLanes ? partial : destination;
  if constexpr (kType == DType::f32) store(out, v);
  if constexpr (kType == DType::bf16) store(out, to_bfloats(v));
  if constexpr (kType == DType::f16) store(out, to_halves(v));
  if (count < kLanes) __builtin_memcpy(destination, partial, count * kSize<kType>);
}

// Calls visit(start, lanes) over `count` elements; `lanes` is a constant for all but the last.
template <class Visit>
TQ_INLINE void for_each_vector(int64_t count, Visit visit) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) visit(i, kLanes);
  if (i < count) visit(i, static_cast<int>(count - i));
}

template <class Visit>
TQ_INLINE void with_dtype(DType dtype, Visit visit) {
  if (dtype == DType::f32) return visit.template operator()<DType::f32>();
  if (dtype == DType::bf16) return visit.template operator()<DType::bf16>();
  visit.template operator()<DType::f16>();
}

inline void to_floats(const void* x, DType dtype, int64_t count, float* out) {
  with_dtype(dtype, [=]<DType kType> {
    for_each_vector(count, [=](int64_t i, int lanes) TQ_INLINE_LAMBDA {
      const F32 v = load_floats<kType>(static_cast<const char*>(x) + i * kSize<kType>, lanes);
      store_floats(out + i, v, lanes);
    });
  });
}

inline void finish(const cpu::Finish& job) {
  with_dtype(job.dtype, [job]<DType kType> {
    for (int64_t row = 0; row < job.rows; ++row) {
      const float* sums = job.sums + row * job.sums_stride;
      const int64_t y_row = job.y_index ? job.y_index[row] : row;
      char* y = static_cast<char*>(job.y) + y_row * job.y_stride * kSize<kType>;
      for_each_vector(job.columns, [&](int64_t i, int lanes) TQ_INLINE_LAMBDA {
        F32 v = load_floats(sums + i, lanes);
        if (job.scales) v *= load_floats(job.scales + i, lanes);
        if (job.bias) v += load_floats(job.bias + i, lanes);
        store_floats<kType>(y + i * kSize<kType>, v, lanes);
      });
    }
  });
}

}  // namespace tq::TQ_ISA
