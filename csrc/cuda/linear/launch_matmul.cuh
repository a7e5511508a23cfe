// Compiles a codec's tiled kernels, and launches one.
#pragma once

#include "cuda/linear/mma_kernel.cuh"
#include "cuda/linear/wgmma_kernel.cuh"

namespace tq::cuda {

template <class Codec, DType T, int Index>
void launch_tiling(const Queue& queue, const Matmul& m) {
  constexpr Tiling shape = kTilings[Index];
  if constexpr (shape.serves(Codec::kRange) && (shape.use != Use::exact || T == DType::f16)) {
    const Grid grid = m.grid(shape, queue.device.level);
    if constexpr (shape.engine == Engine::mma) {
      launch<mma_kernel<Codec, T, Index>>(queue, grid, m);
    } else {
      launch<wgmma_kernel<Codec, T, Index>>(queue, grid, WgmmaMatmul::of(m, shape));
    }
  } else {
    throw std::logic_error("a plan names a matmul kernel that is not compiled");
  }
}

template <class Codec>
void launch_matmul(const Queue& queue, const Matmul& m, DType dtype, int tiling) {
  with_index<kTilingCount>(tiling, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    if (dtype == DType::f16) return launch_tiling<Codec, DType::f16, kIndex>(queue, m);
    launch_tiling<Codec, DType::bf16, kIndex>(queue, m);
  });
}

}  // namespace tq::cuda
