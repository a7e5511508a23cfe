// Dot products of one FP32 vector with the rows of a small float matrix, such as a router's.
#pragma once

#include "cpu/kernels/convert.h"

namespace tq::TQ_ISA {

template <DType kType, int kRows>
TQ_INLINE void dot_some_rows(const float* x, const char* rows, int64_t columns, float* out) {
  F32 sums[kRows] = {};
  for_each_vector(columns, [&](int64_t i, int lanes) TQ_INLINE_LAMBDA {
    const F32 v = load_floats(x + i, lanes);
    TQ_UNROLL for (int r = 0; r < kRows; ++r) {
      sums[r] = fma(v, load_floats<kType>(rows + (r * columns + i) * kSize<kType>, lanes), sums[r]);
    }
  });
  TQ_UNROLL for (int r = 0; r < kRows; ++r) {
    const auto four = Vector<float, 4>(fold_to_four(I32(sums[r]), [](auto a, auto b) {
      return decltype(a)(Vector<float, 4>(a) + Vector<float, 4>(b));
    }));
    out[r] = (four[0] + four[2]) + (four[1] + four[3]);
  }
}

inline void dot_rows(const float* x, const void* matrix, DType dtype, int64_t rows, int64_t columns,
                     float* out) {
  constexpr int kRows = 8;  // enough sums to cover the latency of a multiply-add
  with_dtype(dtype, [=]<DType kType> {
    const char* first = static_cast<const char*>(matrix);
    const int64_t row_bytes = columns * kSize<kType>;
    int64_t r = 0;
    for (; r + kRows <= rows; r += kRows) {
      dot_some_rows<kType, kRows>(x, first + r * row_bytes, columns, out + r);
    }
    for (; r < rows; ++r) dot_some_rows<kType, 1>(x, first + r * row_bytes, columns, out + r);
  });
}

}  // namespace tq::TQ_ISA
