// iq2_s: | scale: FP16 | 32 indices: low bytes | 256 signs | their high 2 bits |
//        | 16 group scales: nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq2_s>() {
  return {.code = kLookedUp,
          .scale = {{74, 4}},
          .factors = 0,
          .group = 16,
          .table = Table(kIq2Levels),
          .odd_unit = 0.125f,
          .octets = {.index = {{2, 8}, {66, 2}}, .indices = 1, .signs = {34, 8}}};
}

template <>
inline constexpr const unsigned* kCodebook<FormatId::iq2_s> = kIq2SCodebook;

}  // namespace tq::cuda::ggml
