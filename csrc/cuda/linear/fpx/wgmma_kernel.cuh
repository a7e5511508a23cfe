// FPx matmul on Hopper's wgmma, for more tokens than mma.sync can multiply at memory speed.
//
// The weight is the operand that wgmma takes from registers, in the same fragments as mma.sync's,
// and x is read straight from shared memory. A warp decodes half a tile while the tensor cores
// work on the half before. The copy engine fills the ring at the word of one thread.
#pragma once

#include "cuda/linear/epilogue.cuh"
#include "cuda/tensor_map.cuh"

namespace tq::cuda::fpx {

struct WgmmaMatmul {
  CUtensorMap x;
  CUtensorMap weight;  // a row of this matrix is a row of tiles
  Matmul m;

  static WgmmaMatmul of(const Matmul& m, const Tiling& shape, int bits) {
    return {make_tensor_map({m.x, m.x_rows, m.x_row_bytes / 4, m.x_row_bytes, shape.tokens,
                             kSwizzledRowBytes / 4, true}),
            make_tensor_map({m.packed, int64_t{m.routes.experts} * m.row_tiles, m.strip_bytes / 4,
                             m.strip_bytes, shape.row_tiles(), fpx_tile_bytes(bits) / 4, false}),
            m};
  }
};

// Step s, one column of tiles, lies in stage s % stages. Its `filled` barrier counts the bytes
// that have arrived, and its `drained` barrier the warps that are done with it.
template <int Bits, Tiling Shape>
struct WgmmaRing {
  static constexpr int kXBytes = Shape.x_stage_bytes();
  static constexpr int kWeightBytes = Shape.weight_stage_bytes(fpx_tile_bytes(Bits));
  static constexpr int kBufferBytes = Shape.buffer_bytes(fpx_tile_bytes(Bits), Level::sm90a);
  static_assert(Shape.column_warps == 1 && Shape.row_warps % 4 == 0);
  static_assert(kXBytes % 1024 == 0, "the swizzle follows address bits");

  __device__ static unsigned stage(unsigned step) { return step % Shape.stages; }
  __device__ static unsigned parity(unsigned step) { return step / Shape.stages % 2; }
  __device__ static uint8_t* x(int step) { return ptx::shared_memory() + stage(step) * kXBytes; }
  __device__ static uint8_t* weights(int step) {
    return ptx::shared_memory() + Shape.stages * kXBytes + stage(step) * kWeightBytes;
  }
  __device__ static uint64_t* filled(int step) {
    return reinterpret_cast<uint64_t*>(ptx::shared_memory() + kBufferBytes) + stage(step);
  }
  __device__ static uint64_t* drained(int step) { return filled(step) + Shape.stages; }

  __device__ static void init() {
    for (int step = 0; step < Shape.stages; ++step) {
      ptx::init_barrier(filled(step), 1);
      ptx::init_barrier(drained(step), Shape.row_warps);
    }
    ptx::fence_for_async_units();
  }

  __device__ static void start_copies(const WgmmaMatmul& p, const Work& work, int step) {
    if (step >= work.column_tiles) return;
    if (step >= Shape.stages) ptx::wait_for_phase(drained(step), parity(step - Shape.stages));
    const int column_tile = work.first_column_tile + step;
    ptx::arrive_expecting(filled(step), kXBytes + kWeightBytes);
    ptx::copy_box(weights(step), &p.weight, work.matrix * p.m.row_tiles + work.first_row_tile,
                  column_tile * (fpx_tile_bytes(Bits) / 4), filled(step));
    ptx::copy_box(x(step), &p.x, work.first_x_row, column_tile * (kSwizzledRowBytes / 4),
                  filled(step));
  }
};

template <DType T, Tiling Shape>
__device__ void start_multiplying(Accumulators<Shape>& sums, uint32_t (&a)[Shape.warp_tiles][2][4],
                                  const uint8_t* x) {
  ptx::pin(a);
  ptx::fence_wgmma();
#pragma unroll
  for (int step = 0; step < 2; ++step) {
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
      ptx::wgmma<T>(sums[tile], a[tile][step], x + step * 2 * kChunkBytes);
    }
  }
  ptx::commit_wgmma();
}

template <int Bits, DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(), kTilings[Index].resident)
    wgmma_kernel(const __grid_constant__ WgmmaMatmul p) {
  constexpr Tiling Shape = kTilings[Index];
  if (ptx::level() != Level::sm90a) return;
  using Ring = WgmmaRing<Bits, Shape>;
  // A stage is refilled two steps after its use, so that the copying thread seldom waits.
  constexpr int kAhead = Shape.stages - 2;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const bool copier = threadIdx.x == 0;
  if (copier) Ring::init();
  ptx::sync_block();
  const Work work(p.m, Shape.tokens, Shape.row_tiles(), fpx_tile_bytes(Bits));
  if (work.tokens == 0) return;
  if (copier) {
    for (int step = 0; step < kAhead; ++step) Ring::start_copies(p, work, step);
  }
  Epilogue<T, Shape> epilogue(p.m, work);
  epilogue.load_finish();

  Accumulators<Shape> sums = {};
  ptx::pin(sums);
  uint32_t a[2][Shape.warp_tiles][2][4];
  for (int step = 0; step < work.column_tiles; ++step) {
    ptx::wait_for_phase(Ring::filled(step), Ring::parity(step));
    LaneCodes<Bits> codes[Shape.warp_tiles];
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
      codes[tile].load(
          Ring::weights(step) + (warp * Shape.warp_tiles + tile) * fpx_tile_bytes(Bits), lane);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::wait_for_wgmma<1>();  // this half of the step before is done, so a[half] is free
      if (half == 1 && step > 0 && lane == 0) ptx::arrive(Ring::drained(step - 1));
      decode_half<T>(a[half], codes, p.m.decoder, half);
      start_multiplying<T, Shape>(sums, a[half], Ring::x(step) + half * kSwizzledRowBytes / 2);
    }
    if (copier) Ring::start_copies(p, work, step + kAhead);
    ptx::sync_warp();
  }
  ptx::wait_for_wgmma<0>();
  ptx::pin(sums);
  epilogue.write(sums);
}

}  // namespace tq::cuda::fpx
