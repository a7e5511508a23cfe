// q4_1: | scale: FP16 | minimum: FP16 | 32 nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q4_1>() {
  return {.code = {{4, 4, 16}}, .scale = kFirstHalf, .offset = kSecondHalf};
}

}  // namespace tq::cuda::ggml
