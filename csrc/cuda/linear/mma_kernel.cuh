// Matmul on mma.sync, for every format and every GPU from sm75 up.
//
// The weight is the 16-row operand, so that one token wastes 7 of 8 columns and not 15 of 16 rows.
// Weights and x stream through a ring of stages filled by cp.async, deep enough to keep memory
// busy. With few tokens the warps of a block split K, which costs no traffic beyond the block.
#pragma once

#include "cuda/linear/epilogue.cuh"

namespace tq::cuda {

// One thread's part in the ring. A stage holds a swizzled tile of x for each column warp, then
// each warp's weight tiles.
template <class Codec, Tiling Shape>
class MmaRing {
  static constexpr int kTileBytes = Codec::kBytes.staged();
  static constexpr int kHeaderChunks = Codec::kBytes.header / kChunkBytes;
  static constexpr int kXBytes = Shape.x_stage_bytes();
  static constexpr int kStageBytes = kXBytes + Shape.weight_stage_bytes(kTileBytes);
  static constexpr int kTileChunks = kSwizzledRowBytes / kChunkBytes;
  static constexpr int kTokenChunks = Shape.column_warps * kTileChunks;
  static constexpr int kTokensAtOnce = Shape.threads() / kTokenChunks;

 public:
  __device__ MmaRing(const Matmul& m, const Work& work) : m_(m), work_(work) {
    constexpr TileBytes bytes = Codec::kBytes;
    const int first_strip = warp() % Shape.row_warps * Shape.warp_tiles;
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
      weights_[tile] =
          work.strip(m, first_strip + tile) + bytes.body_at(column_tile(0)) + lane() * kChunkBytes;
    }
    if constexpr (kHeaderChunks > 0) {
      headers_ = work.strip(m, first_strip + lane() / kHeaderChunks) +
                 bytes.header_at(0, m.column_tiles) + lane() % kHeaderChunks * kChunkBytes;
    }
    x_ = m.x + (work.first_x_row + threadIdx.x / kTokenChunks) * m.x_row_bytes;
    x_chunk_ = work.first_column_tile * kTileChunks + threadIdx.x % kTokenChunks;
  }

  __device__ int steps() const { return ceil_div(work_.column_tiles, Shape.column_warps); }

  // The last step may have fewer tiles than there are column warps.
  __device__ bool warp_has_tile(int step) const {
    return step * Shape.column_warps + column_warp() < work_.column_tiles;
  }

  // To be called for each step in turn. Steps past the end commit an empty group.
  __device__ void start_copies(int step, int stage) {
    if (warp_has_tile(step)) copy_weights(step, stage);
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
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ int column_tile(int step) const {
    return work_.first_column_tile + step * Shape.column_warps + column_warp();
  }

  __device__ void copy_weights(int step, int stage) {
    constexpr TileBytes bytes = Codec::kBytes;
    const int mine = lane() * kChunkBytes;
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
#pragma unroll
      for (int done = 0; done < bytes.body; done += kWarpSize * kChunkBytes) {
        if (done + mine >= bytes.body) break;
        ptx::copy_async(weight_tile(stage, tile) + done + mine, weights_[tile] + done);
      }
      weights_[tile] += Shape.column_warps * bytes.body;
    }
    if constexpr (kHeaderChunks > 0) {
      if (lane() < Shape.warp_tiles * kHeaderChunks) {
        ptx::copy_async(weight_tile(stage, lane() / kHeaderChunks) + bytes.body +
                            lane() % kHeaderChunks * kChunkBytes,
                        headers_ + bytes.header_at(column_tile(step), 0));
      }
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
  const uint8_t* headers_;
  const uint8_t* x_;
  int x_chunk_;
};

template <class Codec, DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(), kTilings[Index].resident)
    mma_kernel(const __grid_constant__ Matmul m) {
  constexpr Tiling Shape = kTilings[Index];
  if (T == DType::bf16 && ptx::level() < Level::sm80) return;
  const int stages = Shape.stages_at(ptx::level());
  const Work work(m, Shape.tokens, Shape.row_tiles(), Codec::kBytes.body);
  if (work.tokens == 0) return;
  MmaRing<Codec, Shape> ring(m, work);
#pragma unroll
  for (int step = 0; step < stages - 1; ++step) ring.start_copies(step, step);
  Epilogue<T, Shape> epilogue(m, work);
  if (Codec::kIsFpx) epilogue.load_finish();

  Accumulators<Shape> sums = {};
  int stage = 0, free_stage = stages - 1;
  for (int step = 0; step < ring.steps(); ++step) {
    ptx::wait_for_copies<Shape.stages - 2>();
    ptx::sync_block();  // this stage is whole, and the one before is no longer read
    ring.start_copies(step + stages - 1, free_stage);
    if (ring.warp_has_tile(step)) {
      Codec::template multiply<T>(sums, ring.weight_tile(stage, 0),
                                  ring.x_tile(stage, ring.column_warp()), m);
    }
    free_stage = stage;
    stage = stage + 1 == stages ? 0 : stage + 1;
  }
  if (!Codec::kIsFpx) epilogue.load_finish();
  epilogue.write(sums);
}

template <class Codec>
void launch_mma(const Queue& queue, const Matmul& m, DType dtype, int tiling) {
  const Grid grid = m.grid(kTilings[tiling], Codec::kBytes, queue.device.level);
  with_index<kTilingCount>(tiling, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    constexpr Tiling shape = kTilings[kIndex];
    if constexpr (shape.engine == Engine::mma && shape.serves(Codec::kIsFpx)) {
      if (dtype == DType::f16) launch<mma_kernel<Codec, DType::f16, kIndex>>(queue, grid, m);
      if (dtype == DType::bf16) launch<mma_kernel<Codec, DType::bf16, kIndex>>(queue, grid, m);
    }
  });
}

}  // namespace tq::cuda
