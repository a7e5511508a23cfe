// q8_0: | scale: FP16 | 32 signed bytes |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::q8_0>() {
  return {.code = {{2, 8}}, .scale = kFirstHalf};
}

}  // namespace tq::cuda::ggml
