// nvfp4: | 4 group scales: E4M3 | 4 groups of 16 nibbles, each an E2M1 float |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::nvfp4>() {
  return {.code = {{4, 4, 8}},
          .scale = {{0, 8}},
          .group = 16,
          .table = Table(kTwiceE2m1),
          .is_e4m3 = true};
}

}  // namespace tq::cuda::ggml
