// q5_k: | 16 bytes of scales, as in q4_k | 256 fifth bits | 256 nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q5_k>() {
  return {.code = {{48, 4, 32}, {16, 1, 32}},
          .scale = kSix,
          .offset = kSix,
          .factors = 0,
          .sixes = true};
}

}  // namespace tq::cuda::ggml
