// q2_k: | 16 of (group scale: 4 bits, group minimum: 4 bits) | 256 2-bit codes |
//       | scale: FP16 | minimum: FP16 |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q2_k>() {
  return {.code = {{16, 2, 32}},
          .scale = {{0, 4, 16}},
          .offset = {{0, 4, 16, 16}},
          .factors = 80,
          .group = 16};
}

}  // namespace tq::cuda::ggml
