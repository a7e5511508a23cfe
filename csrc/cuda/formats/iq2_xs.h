// iq2_xs: | scale: FP16 | 32 of (index: 9 bits | 7 signs) | 16 group scales: nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq2_xs>() {
  return {.code = kLookedUp,
          .scale = {{66, 4}},
          .factors = 0,
          .group = 16,
          .table = Table(kIq2Levels),
          .odd_unit = 0.125f,
          .octets = {.index = {spaced(2, 0, 8, 16), spaced(2, 8, 1, 16)},
                     .indices = 1,
                     .signs = spaced(2, 9, 7, 16)}};
}

template <>
inline constexpr const unsigned* kCodebook<FormatId::iq2_xs> = kIq2XsCodebook;

}  // namespace tq::cuda::ggml
