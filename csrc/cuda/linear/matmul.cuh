// The arguments of the tiled matmul kernels, and how their work is dealt out to blocks.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/linear/part.cuh"
#include "cuda/linear/routes.cuh"
#include "cuda/linear/tilings.h"

namespace tq::cuda {

// Here `rows` and `row_tiles` count the sums of one token and part, and `steps` the tiles of x that
// go into each. Those are the weight's rows and columns or, backward, its columns and rows.
struct Matmul {
  Part parts[2];  // gate and up, in one format; or the same one twice
  int strip_tiles;
  // (x_rows, x_row_bytes), with the terms of a position next to each other. Rows are aligned to 16
  // bytes, and padded with zeros.
  const uint8_t* x;
  const float* factors;  // (positions,), which undo the scaling of x; or null
  int64_t x_row_bytes;
  int x_rows;
  int sharing;  // positions that have one row of x; more than 1 only if each is a group
  Routes routes;
  int rows, row_tiles, steps;
  int splits;
  bool clustered;
  Results results;
  bool y_takes_fours;  // its rows, and the residual's, are whole, aligned runs of four values
  // Unless null, the bare sums go here in place of the results, to be added up by another kernel:
  // (splits, or 1 if clustered; positions; 16 * row_tiles).
  float* partials;

  constexpr int token_blocks(const Tiling& shape) const {
    return routes.ids ? routes.group_count : ceil_div(routes.slots, shape.tokens / shape.terms());
  }
  constexpr int block_row_tiles(const Tiling& shape) const {
    return shape.row_tiles() >> results.is_gated;
  }

  Grid grid(const Tiling& shape, Level level) const {
    return {.blocks =
                int64_t{token_blocks(shape)} * ceil_div(row_tiles, block_row_tiles(shape)) * splits,
            .threads = shape.threads(),
            .shared_bytes = shape.shared_bytes(parts[0].bytes, level),
            .cluster_size = clustered ? splits : 1,
            .starts_early = true};
  }

  __device__ float* partial(int split, int position, int row) const {
    return partials +
           (int64_t{clustered ? 0 : split} * routes.slots + position) * row_tiles * kTileRows + row;
  }
};

// Which of a weight's tiles.
struct TileIndex {
  int part, strip, column;
};

// One block's share. With no positions, the block and its whole cluster have nothing to do.
template <Tiling Shape>
struct Work {
  int first_position, positions;
  int first_x_row;
  int matrix = 0;
  int first_row_tile;
  int split;
  int first_step, steps;

  // Splits of one part of y are neighbours, as a cluster needs. Then come the token blocks of a
  // band, then rows, then bands: blocks that run together share both x and weights in L2.
  //
  // This also waits for the kernel before ours, and first starts the block's first weights towards
  // L2. A small layer takes little longer than a launch, so that gap is worth filling.
  __device__ explicit Work(const Matmul& m) {
    constexpr Tiling shape = Shape;
    constexpr unsigned kBand = 16;
    const unsigned token_blocks = m.token_blocks(shape);
    const unsigned row_blocks = ceil_div(m.row_tiles, m.block_row_tiles(shape));
    const unsigned part = blockIdx.x / m.splits;
    const unsigned band = part / (kBand * row_blocks), within = part % (kBand * row_blocks);
    const unsigned width = min(kBand, token_blocks - band * kBand);
    const int token_block = band * kBand + within % width;
    first_row_tile = within / width * m.block_row_tiles(shape);
    split = blockIdx.x % m.splits;
    first_step = split * m.steps / m.splits;
    steps = (split + 1) * m.steps / m.splits - first_step;
    if (Shape.use != Use::backward && !m.routes.ids) prefetch(m);
    follow_earlier_kernels();

    if (m.routes.ids) {
      const Group group = m.routes.group(token_block);
      matrix = group.expert, first_position = group.first, positions = group.count;
    } else {
      constexpr int kMost = Shape.tokens / Shape.terms();
      first_position = token_block * kMost;
      positions = min(kMost, m.routes.slots - first_position);
    }
    first_x_row = first_position / m.sharing * Shape.terms();
  }

  // What a stage holds as its tile `index`, in the block's first step. Forward, the next step has
  // the next column_warps columns; backward, the next kStepStrips strips.
  __device__ TileIndex tile(const Matmul& m, unsigned index) const {
    if constexpr (Shape.use == Use::backward) {
      return {0, int(kStepStrips * first_step + index % kStepStrips),
              int(first_row_tile / kStepStrips + index / kStepStrips)};
    }
    constexpr int kHalf = Shape.row_tiles() / 2;
    const int row = index % Shape.row_tiles();
    return {row / kHalf, first_row_tile + (m.results.is_gated ? row % kHalf : row),
            int(first_step + index / Shape.row_tiles())};
  }

  // Blocks that hang over the last strip read it again, and drop those sums.
  __device__ const uint8_t* strip(const Matmul& m, const TileIndex& tile) const {
    const Part& first = m.parts[0];
    return m.parts[tile.part].packed + matrix * first.matrix_bytes +
           min(tile.strip, first.strips() - 1) * first.strip_bytes;
  }

 private:
  __device__ void prefetch(const Matmul& m) const {
    constexpr int kPrefetchTiles = 64;
    const TileBytes bytes = m.parts[0].bytes;
    if (threadIdx.x >= Shape.row_tiles() || steps == 0) return;
    ptx::prefetch_to_l2(strip(m, tile(m, threadIdx.x)) + bytes.body_at(first_step),
                        min(steps, kPrefetchTiles / Shape.row_tiles()) * bytes.body);
  }
};

// A tile in shared memory.
struct StagedTile {
  const uint8_t *body, *header;
};

template <Tiling Shape>
using Accumulators = float[Shape.warp_tiles][Shape.tokens / kTileTokens][4];

// The B fragments of eight tokens, for the two steps in one half of a swizzled tile of x.
__device__ inline void load_x_fragments(uint32_t (&b)[4], const uint8_t* x, int token_tile,
                                        int half) {
  const int lane = threadIdx.x % kWarpSize;
  ptx::load_matrices(b,
                     x + swizzled_offset(token_tile * kTileTokens + lane % 8, 4 * half + lane / 8));
}

}  // namespace tq::cuda
