// Brings an FP32 row into FP16's range, exactly.
#pragma once

#include <cuda_runtime.h>

namespace tq::cuda {

// Powers of two. With `scale`, the row's largest magnitude lands in [2^14, 2^15).
struct Fp16Scaling {
  float scale, inverse;

  __device__ explicit Fp16Scaling(float largest) {
    // The bounds keep both normal.
    const int exponent = min(max(int(__float_as_uint(largest) >> 23), 16), 254);
    scale = __uint_as_float((127 + 14 + 127 - exponent) << 23);
    inverse = __uint_as_float((exponent - 14) << 23);
  }
};

}  // namespace tq::cuda
