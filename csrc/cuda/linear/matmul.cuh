// The arguments of the matmul kernels, and how their work is dealt out to blocks.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/linear/fpx/decode.cuh"
#include "cuda/linear/routes.cuh"
#include "cuda/linear/tilings.h"

namespace tq::cuda {

// y = (x weight^T) * scales + bias, or else partials = x weight^T
struct Matmul {
  const uint8_t* x;  // (x_rows, x_row_bytes); rows are aligned to 16 bytes and padded with zeros
  const uint8_t* packed;
  const float* scales;  // (rows,), or null
  const void* bias;     // (rows,), or null
  void* y;              // (tokens, y_stride)
  // (parts, tokens, 16 * row_tiles), with a part for each split of K unless a cluster adds them up.
  float* partials;
  int64_t x_row_bytes;
  int64_t strip_bytes;
  int x_rows;
  int tokens;
  int rows;
  int y_stride;
  bool y_takes_fours;  // its rows are whole, aligned runs of four 16-bit values
  int row_tiles;
  int column_tiles;
  int splits;
  bool clustered;
  fpx::Decoder decoder;
  Routes routes;
  int terms;    // tokens for each position
  int sharing;  // positions that have one row of x; more than 1 only if each is a group

  constexpr int token_blocks(int block_tokens) const {
    return routes.ids ? routes.group_count : ceil_div(tokens, block_tokens);
  }

  Grid grid(const Tiling& shape, TileBytes bytes, Level level) const {
    return {.blocks = int64_t{token_blocks(shape.tokens)} * ceil_div(rows, shape.rows()) * splits,
            .threads = shape.threads(),
            .shared_bytes = shape.shared_bytes(bytes.staged(), level),
            .cluster_size = clustered ? splits : 1,
            .starts_early = true};
  }

  __device__ float* partial(int split, int token, int row) const {
    return partials + (int64_t{clustered ? 0 : split} * tokens + token) * row_tiles * kTileRows +
           row;
  }
};

// One block's share. With no tokens, the block and its whole cluster have nothing to do.
struct Work {
  int first_token;
  int first_x_row;
  int tokens;
  int matrix = 0;
  int first_row_tile;
  int split;
  int first_column_tile;
  int column_tiles;

  // Splits of one part of y are neighbours, as a cluster needs. Then come the token blocks of a
  // band, then rows, then bands: blocks that run together share both x and weights in L2.
  //
  // This also waits for the kernel before ours, and first starts the block's first weights towards
  // L2. A small layer takes little longer than a launch, so that gap is worth filling.
  __device__ Work(const Matmul& m, int block_tokens, int block_row_tiles, int tile_bytes) {
    constexpr unsigned kBand = 16;
    const unsigned token_blocks = m.token_blocks(block_tokens);
    const unsigned row_blocks = ceil_div(m.row_tiles, block_row_tiles);
    const unsigned part = blockIdx.x / m.splits;
    const unsigned band = part / (kBand * row_blocks), within = part % (kBand * row_blocks);
    const unsigned width = min(kBand, token_blocks - band * kBand);
    const int token_block = band * kBand + within % width;
    first_row_tile = within / width * block_row_tiles;
    split = blockIdx.x % m.splits;
    first_column_tile = split * m.column_tiles / m.splits;
    column_tiles = (split + 1) * m.column_tiles / m.splits - first_column_tile;

    constexpr int kPrefetchTiles = 64;
    const int bytes = min(column_tiles, kPrefetchTiles / block_row_tiles) * tile_bytes;
    if (!m.routes.ids && int(threadIdx.x) < block_row_tiles && bytes > 0) {
      ptx::prefetch_to_l2(strip(m, threadIdx.x) + int64_t{first_column_tile} * tile_bytes, bytes);
    }
    follow_earlier_kernels();

    if (m.routes.ids) {
      const Group group = m.routes.group(token_block);
      matrix = group.expert;
      first_token = group.first * m.terms;
      first_x_row = group.first / m.sharing * m.terms;
      tokens = group.count * m.terms;
    } else {
      first_x_row = first_token = token_block * block_tokens;
      tokens = min(block_tokens, m.tokens - first_token);
    }
  }

  // Blocks that hang over the last strip read it again, and drop those sums.
  __device__ const uint8_t* strip(const Matmul& m, int index) const {
    return m.packed +
           (int64_t{matrix} * m.row_tiles + min(first_row_tile + index, m.row_tiles - 1)) *
               m.strip_bytes;
  }
};

// The B fragments of eight tokens, for the two steps in one half of a swizzled tile of x.
__device__ inline void load_x_fragments(uint32_t (&b)[4], const uint8_t* x, int token_tile,
                                        int half) {
  const int lane = threadIdx.x % kWarpSize;
  ptx::load_matrices(b,
                     x + swizzled_offset(token_tile * kTileTokens + lane % 8, 4 * half + lane / 8));
}

}  // namespace tq::cuda
