// The FPx kernels for codes of TQ_BITS bits.
#include <utility>

#include "cuda/fpx/fp32_kernel.cuh"
#include "cuda/fpx/kernels.cuh"
#include "cuda/fpx/mma_kernel.cuh"
#include "cuda/fpx/wgmma_kernel.cuh"

namespace tq::cuda::fpx {
namespace {

template <int Bits, DType T, int Index>
void launch_tiling(const Queue& queue, const Matmul& m) {
  constexpr Tiling shape = kTilings[Index];
  const Grid grid{.blocks = shape.blocks(m.tokens, m.rows) * m.splits,
                  .threads = shape.threads(),
                  .shared_bytes = shape.shared_bytes(Bits, queue.device.level),
                  .cluster_size = m.clustered() ? m.splits : 1,
                  .starts_early = true};
  if constexpr (shape.engine == Engine::mma) {
    launch<mma_kernel<Bits, T, Index>>(queue, grid, m);
  } else {
    launch<wgmma_kernel<Bits, T, Index>>(queue, grid, WgmmaMatmul::of(m, shape, Bits));
  }
}

template <int Bits, DType T, int... Index>
void launch_tiling(const Queue& queue, const Matmul& m, int index,
                   std::integer_sequence<int, Index...>) {
  ((index == Index ? launch_tiling<Bits, T, Index>(queue, m) : void()), ...);
}

}  // namespace

template <int Bits>
void Kernels<Bits>::pack(const Queue& queue, const Conversion& c) {
  launch<pack_kernel<Bits>>(queue, grid_for_items(c.shape.tiles() * kWarpSize), c);
}

template <int Bits>
void Kernels<Bits>::unpack(const Queue& queue, const Conversion& c) {
  launch<unpack_kernel<Bits>>(queue, grid_for_items(c.shape.tiles() * kTileRows), c);
}

template <int Bits>
void Kernels<Bits>::dequantize(const Queue& queue, const Conversion& c, DType dtype) {
  with_dtype(dtype, [&](auto type) {
    launch<dequantize_kernel<Bits, type.value>>(queue, grid_for_items(c.shape.tiles() * kWarpSize),
                                                c);
  });
}

template <int Bits>
void Kernels<Bits>::matmul(const Queue& queue, const Matmul& m, DType dtype, int tiling) {
  constexpr auto all = std::make_integer_sequence<int, kTilingCount>();
  if (dtype == DType::f16) return launch_tiling<Bits, DType::f16>(queue, m, tiling, all);
  if (dtype == DType::bf16) return launch_tiling<Bits, DType::bf16>(queue, m, tiling, all);
  const int64_t blocks = ceil_div(int64_t{m.tokens}, fp32::kTokens) * ceil_div(m.rows, fp32::kRows);
  launch<fp32::kernel<Bits>>(queue, {blocks, fp32::kThreads, sizeof(fp32::SharedSums)}, m);
}

template struct Kernels<TQ_BITS>;

}  // namespace tq::cuda::fpx
