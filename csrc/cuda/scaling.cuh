// Brings a row of numbers into FP16's range, exactly.
#pragma once

#include <cuda_runtime.h>

namespace tq::cuda {

// Powers of two. With scale(), the row's largest magnitude lands in [2^14, 2^15).
struct Fp16Scaling {
  uint32_t exponent;  // FP32's field, so it fits a byte

  // The bounds keep both powers normal.
  __device__ static Fp16Scaling of(float largest) {
    return {min(max(__float_as_uint(largest) >> 23, 16u), 254u)};
  }
  __device__ float scale() const { return __uint_as_float((127 + 14 + 127 - exponent) << 23); }
  __device__ float inverse() const { return __uint_as_float((exponent - 14) << 23); }
};

}  // namespace tq::cuda
