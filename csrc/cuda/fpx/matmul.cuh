// The arguments of the matmul kernels, and how their work is dealt out to blocks.
#pragma once

#include "cuda/fpx/decode.cuh"
#include "cuda/fpx/tilings.h"

namespace tq::cuda::fpx {

// y = (x weight^T) * scales + bias
struct Matmul {
  const uint8_t* x;  // (tokens, x_row_bytes); rows are aligned to 16 bytes and padded with zeros
  const uint8_t* packed;
  const float* scales;  // (rows,)
  const void* bias;     // (rows,), or null
  void* y;              // (tokens, rows)
  // (splits, tokens, 16 * row_tiles): where blocks that split K leave their sums, if no cluster.
  float* partials;
  int64_t x_row_bytes;
  int tokens;
  int rows;
  int row_tiles;
  int column_tiles;
  int splits;
  Decoder decoder;

  constexpr bool clustered() const { return splits > 1 && partials == nullptr; }

  __device__ float* partial(int split, int token, int row) const {
    return partials + (int64_t{split} * tokens + token) * row_tiles * kTileRows + row;
  }

  __device__ const uint8_t* tile(int bits, int row_tile, int column_tile) const {
    // Blocks that hang over the last row read it again, and drop those sums.
    return packed +
           (int64_t{min(row_tile, row_tiles - 1)} * column_tiles + column_tile) * tile_bytes(bits);
  }
};

// One block's share.
struct Work {
  int first_token;
  int tokens;
  int first_row_tile;
  int split;
  int first_column_tile;
  int column_tiles;

  // Splits of one part of y are neighbours, as a cluster needs. Then come the token blocks of a
  // band, then rows, then bands: blocks that run together share both x and weights in L2.
  __device__ Work(const Matmul& m, int block_tokens, int block_row_tiles) {
    constexpr unsigned kBand = 16;
    const unsigned token_blocks = ceil_div(m.tokens, block_tokens);
    const unsigned row_blocks = ceil_div(m.row_tiles, block_row_tiles);
    const unsigned part = blockIdx.x / m.splits;
    const unsigned band = part / (kBand * row_blocks), within = part % (kBand * row_blocks);
    const unsigned width = min(kBand, token_blocks - band * kBand);
    first_token = (band * kBand + within % width) * block_tokens;
    tokens = min(block_tokens, m.tokens - first_token);
    first_row_tile = within / width * block_row_tiles;
    split = blockIdx.x % m.splits;
    first_column_tile = split * m.column_tiles / m.splits;
    column_tiles = (split + 1) * m.column_tiles / m.splits - first_column_tile;
  }
};

// Starts the block's first weights towards L2 while the kernel before ours drains, then waits
// for that kernel. A small layer takes little longer than a launch, so this gap is worth filling.
__device__ inline void begin_block(const Matmul& m, const Work& work, int bits, int row_tiles) {
  constexpr int kPrefetchTiles = 64;
  const int bytes = min(work.column_tiles, kPrefetchTiles / row_tiles) * tile_bytes(bits);
  if (int(threadIdx.x) < row_tiles && bytes > 0) {
    ptx::prefetch_to_l2(m.tile(bits, work.first_row_tile + threadIdx.x, work.first_column_tile),
                        bytes);
  }
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
}

}  // namespace tq::cuda::fpx
