// q6_k: | 256 nibbles | 256 high 2 bits | 16 group scales: signed bytes | scale: FP16 |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q6_k>() {
  return {.code = {{0, 4, 64}, {128, 2, 32}, 32}, .scale = {{192, 8}}, .factors = 208, .group = 16};
}

}  // namespace tq::cuda::ggml
