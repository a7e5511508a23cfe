// iq2_xxs: | scale: FP16 | 8 of (4 indices | 4 times 7 signs | group scale: 4 bits) |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq2_xxs>() {
  return {
      .code = kLookedUp,
      .scale = {spaced(2, 60, 4, 64)},
      .factors = 0,
      .table = Table(kIq2Levels),
      .odd_unit = 0.125f,
      .octets = {.index = {spaced(2, 0, 8, 8, 64)}, .indices = 1, .signs = spaced(6, 0, 7, 7, 64)}};
}

template <>
inline constexpr const unsigned* kCodebook<FormatId::iq2_xxs> = kIq2XxsCodebook;

}  // namespace tq::cuda::ggml
