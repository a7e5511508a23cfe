// FPx matmul on mma.sync, for every GPU from sm75 up.
//
// The weight is the 16-row operand, so that one token wastes 7 of 8 columns and not 15 of 16 rows.
// Weights and x stream through a ring of stages filled by cp.async, deep enough to keep memory
// busy. With few tokens the warps of a block split K, which costs no traffic beyond the block.
#pragma once

#include "cuda/fpx/epilogue.cuh"

namespace tq::cuda::fpx {

// One thread's part in the ring. A stage holds a swizzled tile of x for each column warp, then
// each warp's weight tiles.
template <int Bits, Tiling Shape>
class MmaRing {
  static constexpr int kTileBytes = tile_bytes(Bits);
  static constexpr int kXBytes = Shape.x_stage_bytes();
  static constexpr int kStageBytes = kXBytes + Shape.weight_stage_bytes(Bits);
  static constexpr int kTileChunks = kSwizzledRowBytes / kChunkBytes;
  static constexpr int kTokenChunks = Shape.column_warps * kTileChunks;
  static constexpr int kTokensAtOnce = Shape.threads() / kTokenChunks;

 public:
  __device__ MmaRing(const Matmul& m, const Work& work) : m_(m), work_(work) {
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
      const int row_tile = work.first_row_tile + warp() % Shape.row_warps * Shape.warp_tiles + tile;
      weights_[tile] = m.tile(Bits, row_tile, work.first_column_tile + column_warp()) +
                       threadIdx.x % kWarpSize * kChunkBytes;
    }
    x_ = m.x + (work.first_token + threadIdx.x / kTokenChunks) * m.x_row_bytes;
    x_chunk_ = work.first_column_tile * kTileChunks + threadIdx.x % kTokenChunks;
  }

  __device__ int steps() const { return ceil_div(work_.column_tiles, Shape.column_warps); }

  // The last step may have fewer tiles than there are column warps.
  __device__ bool warp_has_tile(int step) const {
    return step * Shape.column_warps + column_warp() < work_.column_tiles;
  }

  // To be called for each step in turn. Steps past the end commit an empty group.
  __device__ void start_copies(int step, int stage) {
    if (warp_has_tile(step)) copy_weights(stage);
    if (step < steps()) copy_x(stage);
    ptx::commit_copies();
  }

  __device__ static uint8_t* x_tile(int stage, int column_warp) {
    return ptx::shared_memory() + stage * kStageBytes +
           column_warp * Shape.tokens * kSwizzledRowBytes;
  }
  __device__ static uint8_t* weight_tile(int stage, int tile) {
    return x_tile(stage, 0) + kXBytes + (warp() * Shape.warp_tiles + tile) * kTileBytes;
  }
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int column_warp() { return warp() / Shape.row_warps; }

 private:
  __device__ void copy_weights(int stage) {
    const int mine = threadIdx.x % kWarpSize * kChunkBytes;
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
#pragma unroll
      for (int done = 0; done < kTileBytes; done += kWarpSize * kChunkBytes) {
        if (done + mine >= kTileBytes) break;
        ptx::copy_async(weight_tile(stage, tile) + done + mine, weights_[tile] + done);
      }
      weights_[tile] += Shape.column_warps * kTileBytes;
    }
  }

  // Rows past the last token are left as they are: they reach only sums that are dropped.
  // Columns past the last are zeroed, since they meet zero codes and might hold a NaN.
  __device__ void copy_x(int stage) {
    const int token = threadIdx.x / kTokenChunks, chunk = threadIdx.x % kTokenChunks;
    const bool present = x_chunk_ < int(m_.x_row_bytes / kChunkBytes);
    const uint8_t* source = x_ + (present ? int64_t{x_chunk_} * kChunkBytes : 0);
    uint8_t* tile = x_tile(stage, chunk / kTileChunks);
#pragma unroll
    for (int done = 0; done < Shape.tokens; done += kTokensAtOnce) {
      if (token + done >= work_.tokens) break;
      ptx::copy_async(tile + swizzled_offset(token + done, chunk % kTileChunks),
                      source + done * m_.x_row_bytes, present);
    }
    x_chunk_ += kTokenChunks;
  }

  const Matmul& m_;
  const Work& work_;
  const uint8_t* weights_[Shape.warp_tiles];
  const uint8_t* x_;
  int x_chunk_;
};

// Multiplies the warp's tiles of one stage, 32 columns at a time: what one ldmatrix brings.
template <int Bits, DType T, Tiling Shape>
__device__ void multiply_stage(Accumulators<Shape>& sums, const Decoder& decoder, int stage) {
  using Ring = MmaRing<Bits, Shape>;
  const int lane = threadIdx.x % kWarpSize;
  const uint8_t* x = Ring::x_tile(stage, Ring::column_warp());
  LaneCodes<Bits> codes[Shape.warp_tiles];
#pragma unroll
  for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
    codes[tile].load(Ring::weight_tile(stage, tile), lane);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[Shape.warp_tiles][2][4];
    decode_half<T>(a, codes, decoder, half);
#pragma unroll
    for (int group = 0; group < Shape.tokens / kTileTokens; ++group) {
      uint32_t b[4];
      ptx::load_matrices(b,
                         x + swizzled_offset(group * kTileTokens + lane % 8, 4 * half + lane / 8));
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
          ptx::mma<T>(sums[tile][group], a[tile][step], b[2 * step], b[2 * step + 1]);
        }
      }
    }
  }
}

template <int Bits, DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(), kTilings[Index].resident)
    mma_kernel(const __grid_constant__ Matmul m) {
  constexpr Tiling Shape = kTilings[Index];
  if (T == DType::bf16 && ptx::level() < Level::sm80) return;
  const int stages = Shape.stages_at(ptx::level());
  const Work work(m, Shape.tokens, Shape.row_tiles());
  MmaRing<Bits, Shape> ring(m, work);
  begin_block(m, work, Bits, Shape.row_tiles());
#pragma unroll
  for (int step = 0; step < stages - 1; ++step) ring.start_copies(step, step);
  const Epilogue<T, Shape> epilogue(m, work);

  Accumulators<Shape> sums = {};
  int stage = 0, free_stage = stages - 1;
  for (int step = 0; step < ring.steps(); ++step) {
    ptx::wait_for_copies<Shape.stages - 2>();
    ptx::sync_block();  // this stage is whole, and the one before is no longer read
    ring.start_copies(step + stages - 1, free_stage);
    if (ring.warp_has_tile(step)) multiply_stage<Bits, T, Shape>(sums, m.decoder, stage);
    free_stage = stage;
    stage = stage + 1 == stages ? 0 : stage + 1;
  }
  epilogue.write(sums);
}

}  // namespace tq::cuda::fpx
