// Launches the kernels for codes of one width. Each width is compiled on its own, from
// instances/fpx.cu, so that they build in parallel.
#pragma once

#include "cuda/fpx/convert_kernels.cuh"
#include "cuda/fpx/matmul.cuh"

namespace tq::cuda::fpx {

template <int Bits>
struct Kernels {
  static void pack(const Queue& queue, const Conversion& c);
  static void unpack(const Queue& queue, const Conversion& c);
  static void dequantize(const Queue& queue, const Conversion& c, DType dtype);
  // `tiling` indexes kTilings; FP32 has one kernel, and does not read it.
  static void matmul(const Queue& queue, const Matmul& m, DType dtype, int tiling);
};

}  // namespace tq::cuda::fpx
