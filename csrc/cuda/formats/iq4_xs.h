// iq4_xs: | scale: FP16 | 8 group scales: high 2 bits, then low 4 bits |
//         | 8 groups of 32 nibbles, as in iq4_nl |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq4_xs>() {
  constexpr Table table(kIq4Levels);
  return {.code = {{8, 4, 16}}, .scale = {{4, 4, 1}, {2, 2, 1}, 32}, .factors = 0, .table = table};
}

}  // namespace tq::cuda::ggml
