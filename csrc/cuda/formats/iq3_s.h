// iq3_s: | scale: FP16 | 64 indices: low bytes | their ninth bits | 256 signs |
//        | 8 group scales: nibbles |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq3_s>() {
  return {.code = kLookedUp,
          .scale = {{106, 4}},
          .factors = 0,
          .table = Table(kIq3SLevels),
          .odd_unit = 1,
          .octets = {.index = {{2, 8}, {66, 1}}, .indices = 2, .signs = {74, 8}}};
}

template <>
inline constexpr const unsigned* kCodebook<FormatId::iq3_s> = kIq3SCodebook;

}  // namespace tq::cuda::ggml
