// q5_0: | scale: FP16 | 32 fifth bits | 32 nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q5_0>() {
  return {.code = {{6, 4, 16}, {2, 1, 1}, 16}, .scale = kFirstHalf};
}

}  // namespace tq::cuda::ggml
