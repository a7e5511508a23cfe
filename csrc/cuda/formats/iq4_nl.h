// iq4_nl: | scale: FP16 | 32 nibbles, which index a table |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::iq4_nl>() {
  constexpr Table table(kIq4Levels);
  return {.code = {{2, 4, 16}}, .scale = kFirstHalf, .table = table};
}

}  // namespace tq::cuda::ggml
