// The layout of each GGML format that has a file in cuda/formats/.
#pragma once

#include "cuda/formats/common/layout.h"
#include "generated/cuda_formats.h"

namespace tq::cuda::ggml {

// Empty for a format that has none.
constexpr Layout layout_of(FormatId id) {
  switch (id) {
#define TQ_CASE(name)  \
  case FormatId::name: \
    return layout<FormatId::name>();
    TQ_CUDA_FORMATS(TQ_CASE)
#undef TQ_CASE
    default:
      return {};
  }
}

}  // namespace tq::cuda::ggml
