// tq1_0: | 32 bytes of five codes | 16 more | 4 bytes of four codes | scale: FP16 |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::tq1_0>() {
  return {.code = {{0, 2}, {}, 1}, .factors = 52, .trits = {{{32, 5}, {16, 5}, {4, 4}}}};
}

}  // namespace tq::cuda::ggml
