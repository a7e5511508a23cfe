// q5_1: | scale: FP16 | minimum: FP16 | 32 fifth bits | 32 nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q5_1>() {
  return {.code = {{8, 4, 16}, {4, 1, 1}}, .scale = kFirstHalf, .offset = kSecondHalf};
}

}  // namespace tq::cuda::ggml
