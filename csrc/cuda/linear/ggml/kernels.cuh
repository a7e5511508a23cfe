// The kernels of one GGML format.
#pragma once

#include "cuda/linear/ggml/codec.cuh"
#include "cuda/linear/ggml/repack.h"
#include "cuda/linear/kernels.h"
#include "cuda/linear/mma_kernel.cuh"
#include "cuda/linear/rows_kernel.cuh"

namespace tq::cuda {

template <FormatId Id>
Kernels ggml_kernels() {
  using Codec = ggml::Codec<Id>;
  return {ggml::pack, ggml::unpack, launch_rows<Codec>, launch_mma<Codec>};
}

}  // namespace tq::cuda
