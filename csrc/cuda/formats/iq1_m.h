// iq1_m: | 32 indices: low bytes | 32 of (their high 3 bits | a sign) |
//        | 4 of (4 group scales: 3 bits each | a nibble of the FP16 scale) |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq1_m>() {
  return {.code = kLookedUp,
          .scale = {spaced(48, 0, 3, 3, 16)},
          .factors = 0,
          .group = 16,
          .table = Table(kIq1Levels),
          .odd_unit = 0.125f,
          .factor_nibbles = spaced(48, 12, 4, 16),
          .octets = {
              .index = {{0, 8}, spaced(32, 0, 3, 4)}, .indices = 1, .signs = spaced(32, 3, 1, 4)}};
}

template <>
inline constexpr const unsigned* kCodebook<FormatId::iq1_m> = kIq1SCodebook;

}  // namespace tq::cuda::ggml
