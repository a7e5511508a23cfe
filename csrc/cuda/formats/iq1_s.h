// iq1_s: | scale: FP16 | 32 indices: low bytes |
//        | 8 of (4 times their high 3 bits | group scale: 3 bits | a sign) |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq1_s>() {
  return {.code = kLookedUp,
          .scale = {spaced(34, 12, 3, 16)},
          .factors = 0,
          .table = Table(kIq1Levels),
          .odd_unit = 0.125f,
          .octets = {.index = {{2, 8}, spaced(34, 0, 3, 3, 16)},
                     .indices = 1,
                     .signs = spaced(34, 15, 1, 0, 16)}};
}

template <>
inline constexpr const unsigned* kCodebook<FormatId::iq1_s> = kIq1SCodebook;

}  // namespace tq::cuda::ggml
