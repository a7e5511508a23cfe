// Matmul on mma.sync, for every format and every GPU from sm75 up.
//
// The weight is the 16-row operand, so that tokens come in eights. Weights and x stream through a
// ring of stages filled by cp.async, deep enough to keep memory busy. With few tokens the warps of
// a block split K, which costs no traffic beyond the block.
#pragma once

#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/fragments.cuh"

namespace tq::cuda {

// One thread's part in the ring. A stage holds a swizzled tile of x for each column warp, then the
// weight tiles, of which each warp copies warp_tiles.
template <TileBytes Bytes, Tiling Shape>
class MmaRing {
  static constexpr bool kIsBackward = Shape.use == Use::backward;
  static constexpr int kHeaderChunks = Bytes.header / kChunkBytes;
  static constexpr int kXBytes = Shape.x_stage_bytes();
  static constexpr int kStageBytes = kXBytes + Shape.weight_stage_bytes(Bytes);
  static constexpr int kTileChunks = kSwizzledRowBytes / kChunkBytes;
  static constexpr int kTokenChunks = Shape.column_warps * kTileChunks;
  static constexpr int kTokensAtOnce = Shape.threads() / kTokenChunks;

 public:
  __device__ MmaRing(const Matmul& m, const Work<Shape>& work) : m_(m), work_(work) {
    constexpr TileBytes bytes = Bytes;
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
      const TileIndex index = mine(tile);
      weights_[tile] = work.strip(m, index) + bytes.body_at(index.column) + lane() * kChunkBytes;
    }
    if constexpr (kHeaderChunks > 0) {
      const TileIndex index = mine(lane() / kHeaderChunks % Shape.warp_tiles);
      headers_ = work.strip(m, index) +
                 bytes.header_at(kIsBackward ? index.column : 0, m.strip_tiles) +
                 lane() % kHeaderChunks * kChunkBytes;
    }
    x_ = m.x + (work.first_x_row + threadIdx.x / kTokenChunks) * m.x_row_bytes;
    x_chunk_ = work.first_step * kTileChunks + threadIdx.x % kTokenChunks;
  }

  __device__ int steps() const { return ceil_div(work_.steps, Shape.column_warps); }

  // The last step may have fewer tiles than there are column warps.
  __device__ bool warp_has_tile(int step) const {
    return step * Shape.column_warps + column_warp() < work_.steps;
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
  __device__ static uint8_t* weight_tile(int stage, unsigned index) {
    return x_tile(stage, 0) + kXBytes + index * Bytes.staged();
  }
  __device__ static int column_warp() { return warp() / Shape.row_warps; }

 private:
  __device__ static unsigned warp() { return threadIdx.x / kWarpSize; }
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ static unsigned index_of(int tile) { return warp() * Shape.warp_tiles + tile; }

  // Backward, blocks that hang over the last column read it again.
  __device__ TileIndex mine(int tile) const {
    TileIndex index = work_.tile(m_, index_of(tile));
    if (kIsBackward) index.column = min(index.column, m_.strip_tiles - 1);
    return index;
  }

  // Backward, strips past the last are zeros, since they are added up.
  __device__ bool is_present(int step, int tile) const {
    return !kIsBackward || mine(tile).strip + kStepStrips * step < m_.parts[0].strips();
  }

  __device__ void copy_weights(int step, int stage) {
    constexpr TileBytes bytes = Bytes;
    const int chunk = lane() * kChunkBytes;
    const int64_t stride =
        kIsBackward ? kStepStrips * m_.parts[0].strip_bytes : Shape.column_warps * bytes.body;
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
#pragma unroll
      for (int done = 0; done < bytes.body; done += kWarpSize * kChunkBytes) {
        if (done + chunk >= bytes.body) break;
        ptx::copy_async(weight_tile(stage, index_of(tile)) + done + chunk, weights_[tile] + done,
                        is_present(step, tile));
      }
      weights_[tile] += stride;
    }
    if constexpr (kHeaderChunks > 0) {
      const int tile = lane() / kHeaderChunks;
      if (tile >= Shape.warp_tiles) return;
      const int column = work_.first_step + step * Shape.column_warps + column_warp();
      ptx::copy_async(
          weight_tile(stage, index_of(tile)) + bytes.body + lane() % kHeaderChunks * kChunkBytes,
          headers_ + (kIsBackward ? step * stride : bytes.header_at(column, 0)),
          is_present(step, tile));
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
      if (token + done >= work_.positions * Shape.terms()) break;
      ptx::copy_async(tile + swizzled_offset(token + done, chunk % kTileChunks),
                      source + done * m_.x_row_bytes, present);
    }
    x_chunk_ += kTokenChunks;
  }

  const Matmul& m_;
  const Work<Shape>& work_;
  const uint8_t* weights_[Shape.warp_tiles];
  const uint8_t* headers_;
  const uint8_t* x_;
  int x_chunk_;
};

template <DType T, Tiling Shape, class Fragments, class Stage>
__device__ void multiply_step(Accumulators<Shape>& sums, const Fragments& fragments, Stage stage,
                              const uint8_t* x) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[Shape.warp_tiles][2][4];
    fragments.decode(a, stage, half);
#pragma unroll
    for (int tokens = 0; tokens < Shape.tokens / kTileTokens; ++tokens) {
      uint32_t b[4];
      load_x_fragments(b, x, tokens, half);
#pragma unroll
      for (int i = 0; i < 2 * Shape.warp_tiles; ++i) {
        const int k = i / Shape.warp_tiles, tile = i % Shape.warp_tiles;
        ptx::mma<T>(sums[tile][tokens], a[tile][k], b[2 * k], b[2 * k + 1]);
      }
    }
  }
}

template <class Codec, DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(), kTilings[Index].resident)
    mma_kernel(const __grid_constant__ Matmul m) {
  constexpr Tiling Shape = kTilings[Index];
  using Ring = MmaRing<Codec::kBytes, Shape>;
  if (T == DType::bf16 && ptx::level() < Level::sm80) return;
  const int stages = Shape.stages_at(ptx::level());
  const Work<Shape> work(m);
  if (work.positions == 0) return;
  Ring ring(m, work);
#pragma unroll
  for (int step = 0; step < stages - 1; ++step) ring.start_copies(step, step);
  Fragments<Codec, T, Shape> fragments(m, work);
  Epilogue<T, Shape, Codec::kIsFpx> epilogue(m, work);

  Accumulators<Shape> sums = {};
  int stage = 0, free_stage = stages - 1;
  for (int step = 0; step < ring.steps(); ++step) {
    ptx::wait_for_copies<Shape.stages - 2>();
    ptx::sync_block();  // this stage is whole, and the one before is no longer read
    ring.start_copies(step + stages - 1, free_stage);
    if (ring.warp_has_tile(step)) {
      const auto tiles = [&](unsigned index) {
        const uint8_t* body = Ring::weight_tile(stage, index);
        return StagedTile{body, body + Codec::kBytes.body};
      };
      const uint8_t* x = Ring::x_tile(stage, Ring::column_warp());
      if constexpr (Shape.use == Use::exact) {
        multiply_exactly<Codec, Shape>(sums, tiles, x, m.parts[0].decoder);
      } else {
        fragments.begin(tiles, step);
        multiply_step<T, Shape>(sums, fragments, tiles, x);
      }
    }
    free_stage = stage;
    stage = stage + 1 == stages ? 0 : stage + 1;
  }
  if (Shape.use != Use::exact) fragments.finish(sums);
  epilogue.write(sums);
}

}  // namespace tq::cuda
