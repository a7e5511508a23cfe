// iq3_xxs: | scale: FP16 | 64 indices | 8 of (4 times 7 signs | group scale: 4 bits) |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq3_xxs>() {
  return {.code = kLookedUp,
          .scale = {spaced(66, 28, 4, 32)},
          .factors = 0,
          .table = Table(kIq3XxsLevels),
          .odd_unit = 0.25f,
          .octets = {.index = {{2, 8}}, .indices = 2, .signs = spaced(66, 0, 7, 7, 32)}};
}

template <>
inline constexpr const unsigned* kCodebook<FormatId::iq3_xxs> = kIq3XxsCodebook;

}  // namespace tq::cuda::ggml
