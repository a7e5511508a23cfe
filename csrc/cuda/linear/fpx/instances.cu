// The FPx kernels for codes of TQ_BITS bits.
#include "cuda/linear/fpx/codec.cuh"
#include "cuda/linear/fpx/convert_kernels.cuh"
#include "cuda/linear/fpx/fp32_kernel.cuh"
#include "cuda/linear/fpx/wgmma_kernel.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/mma_kernel.cuh"
#include "cuda/linear/rows_kernel.cuh"

namespace tq::cuda {
namespace fpx {
namespace {

constexpr int kBits = TQ_BITS;

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed) {
  launch<pack_kernel<kBits>>(queue, grid_for_items(shape.tiles() * kWarpSize),
                             Conversion{shape, data, packed});
}

void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data) {
  launch<unpack_kernel<kBits>>(queue, grid_for_items(shape.tiles() * kTileRows),
                               Conversion{shape, packed, data});
}

void matmul(const Queue& queue, const Matmul& m, DType dtype, int tiling) {
  if (dtype == DType::f32) {
    const int64_t blocks = m.token_blocks(kFp32Tokens) * int64_t{ceil_div(m.rows, fp32::kRows)};
    return launch<fp32::kernel<kBits>>(queue, {blocks, fp32::kThreads, sizeof(fp32::SharedSums)},
                                       m);
  }
  if (kTilings[tiling].engine == Engine::mma)
    return launch_mma<Codec<kBits>>(queue, m, dtype, tiling);
  with_index<kTilingCount>(tiling, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    constexpr Tiling shape = kTilings[kIndex];
    if constexpr (shape.engine == Engine::wgmma) {
      const Grid grid = m.grid(shape, Codec<kBits>::kBytes, queue.device.level);
      const WgmmaMatmul p = WgmmaMatmul::of(m, shape, kBits);
      if (dtype == DType::f16) launch<wgmma_kernel<kBits, DType::f16, kIndex>>(queue, grid, p);
      if (dtype == DType::bf16) launch<wgmma_kernel<kBits, DType::bf16, kIndex>>(queue, grid, p);
    }
  });
}

}  // namespace
}  // namespace fpx

template <>
Kernels fpx_kernels<TQ_BITS>() {
  return {fpx::pack, fpx::unpack, launch_rows<fpx::Codec<TQ_BITS>>, fpx::matmul};
}

}  // namespace tq::cuda
