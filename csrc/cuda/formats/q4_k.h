// q4_k: | scale: FP16 | minimum: FP16 | 8 group scales and 8 minimums, 6 bits each | 256 nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q4_k>() {
  return {.code = {{16, 4, 32}}, .scale = kSix, .offset = kSix, .factors = 0, .sixes = true};
}

}  // namespace tq::cuda::ggml
