// q4_0: | scale: FP16 | 32 nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q4_0>() {
  return {.code = {{2, 4, 16}, {}, 8}, .scale = kFirstHalf};
}

}  // namespace tq::cuda::ggml
