// q3_k: | 256 third bits | 256 low 2 bits | 16 group scales: low 4 bits, then high 2 bits |
//       | scale: FP16 |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q3_k>() {
  return {.code = {{32, 2, 32}, {0, 1, 32}, 4},
          .scale = {{96, 4, 8}, {104, 2, 4}, 32},
          .factors = 108,
          .group = 16};
}

}  // namespace tq::cuda::ggml
