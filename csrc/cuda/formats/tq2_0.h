// tq2_0: | 256 2-bit codes, as in q2_k | scale: FP16 |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::tq2_0>() {
  return {.code = {{0, 2, 32}, {}, 1}, .factors = 64};
}

}  // namespace tq::cuda::ggml
