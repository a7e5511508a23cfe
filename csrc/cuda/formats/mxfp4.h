// mxfp4: | exponent: 1 byte | 32 nibbles, each an E2M1 float |
#pragma once

#include "cuda/formats/common/layout.h"

namespace tq::cuda::ggml {

template <>
constexpr Layout layout<FormatId::mxfp4>() {
  constexpr Table table(kTwiceE2m1);
  return {.code = {{1, 4, 16}}, .scale = {{0, 8}}, .table = table};
}

}  // namespace tq::cuda::ggml
