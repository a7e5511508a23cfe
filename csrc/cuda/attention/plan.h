// The shapes that the attention kernels are compiled in, and the choice among them.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/attention/formats.h"
#include "cuda/attention/ops.h"

namespace tq::cuda::attention {

enum class Engine {
  wgmma,   // wgmma_kernel.cuh: many rows on Hopper
  decode,  // decode_kernel.cuh: one token, from the usual caches
  mma,     // mma_kernel.cuh: all else with a 16-bit query
  tf32,    // the same kernel, for an FP32 query
  fma,     // fma_kernel.cu: what a card has no tensor cores, or no room, for
};

inline constexpr int kWarpgroup = 4 * kWarpSize;

// A row is one query of one head. The heads that share a KV head are neighbours, so that a block
// of rows reads their keys once, and one token fills as many rows as there are heads in a group.
//
// Warps form a grid of row_warps x key_warps x value_warps, and each takes warp_tiles x 16 rows by
// warp_keys keys. Those that split the values' columns all compute the same logits.
struct Tiling {
  Engine engine;
  int dim;  // head sizes are padded to this
  int warp_tiles;
  int row_warps;
  int key_warps;
  int warp_keys;
  int resident;  // registers are capped so that this many blocks fit a multiprocessor
  int value_warps = 1;

  // Turing and Blackwell need more registers, and most lack the shared memory for a fourth block.
  constexpr int resident_at(Level level) const {
    return level == Level::sm80 || level == Level::sm90a ? resident : std::min(resident, 3);
  }
  constexpr int rows() const { return engine == Engine::decode ? 8 : 16 * warp_tiles * row_warps; }
  constexpr int keys() const { return key_warps * warp_keys; }
  constexpr int threads() const {
    return row_warps * key_warps * value_warps * kWarpSize + (engine == Engine::wgmma) * kWarpgroup;
  }
  constexpr int dim_bytes() const { return dim * (engine == Engine::tf32 ? 4 : 2); }
  // Rows of a tile in shared memory are padded, so that eight of them cover all banks.
  constexpr int row_bytes() const { return dim_bytes() + 16; }
  constexpr int bias_stride() const { return keys() + 8; }

  // The kernels for few rows, which decoding takes, merge their splits and rotate their output.
  // With more rows, that is too much for one block, and other kernels follow.
  constexpr bool merges_itself() const { return rows() <= 16; }
};

// For each engine and size, from the most rows to the fewest.
inline constexpr Tiling kTilings[] = {
    {Engine::wgmma, 64, 1, 8, 1, 128, 1},
    {Engine::wgmma, 128, 1, 8, 1, 128, 1},
    {Engine::wgmma, 256, 1, 8, 1, 80, 1},

    {Engine::decode, 64, 1, 1, 4, 16, 4},
    {Engine::decode, 128, 1, 1, 4, 16, 3},
    {Engine::decode, 256, 1, 1, 4, 16, 2},

    {Engine::mma, 64, 2, 4, 1, 64, 2},
    {Engine::mma, 64, 1, 1, 4, 16, 4},
    {Engine::mma, 128, 2, 4, 1, 64, 2},
    {Engine::mma, 128, 1, 4, 1, 32, 3},
    {Engine::mma, 128, 1, 1, 4, 16, 4},
    {Engine::mma, 256, 1, 8, 1, 64, 1},
    {Engine::mma, 256, 1, 4, 1, 32, 2},
    {Engine::mma, 256, 1, 1, 2, 16, 4},
    {Engine::mma, kMaxHeadDim, 1, 4, 1, 32, 1, 2},
    {Engine::mma, kMaxHeadDim, 1, 1, 1, 16, 3, 4},

    {Engine::tf32, 64, 1, 4, 1, 32, 2},
    {Engine::tf32, 64, 1, 1, 4, 16, 3},
    {Engine::tf32, 128, 1, 4, 1, 32, 2},
    {Engine::tf32, 128, 1, 1, 4, 16, 2},
    {Engine::tf32, 256, 1, 4, 1, 16, 2},
    {Engine::tf32, 256, 1, 1, 1, 16, 3, 2},
    {Engine::tf32, kMaxHeadDim, 1, 1, 1, 16, 2, 4},

    {Engine::fma, kMaxHeadDim, 1, 1, 1, 32, 3, 4},  // takes every problem
};
inline constexpr int kTilingCount = std::size(kTilings), kFmaTiling = kTilingCount - 1;
inline constexpr int kFmaColumns = 128;  // that it holds in shared memory at a time
inline constexpr int kWgmmaStages = 2, kWgmmaBarriers = 5 * kWgmmaStages, kDecodeStages = 3;
inline constexpr int kWorkBytes = 48;

// Where keys or values go in shared memory. They are copied straight into their tile if they are
// aligned and of the query's type. Otherwise their bytes are staged, and decoded from there.
struct TilePlace {
  int tile;
  int stage;
  int stage_stride;  // 0 if not staged
  bool is_one_span;  // the rows of a step have no gaps between them, there or in the stage

  constexpr bool is_staged() const { return stage_stride > 0; }
};

// What a block knows of each of its rows.
struct Row {
  int64_t mask_offset;
  int first_key, end_key;  // that its position lets it see
};

// Offsets in shared memory, which begins with the queries.
struct Layout {
  TilePlace key, value;
  int rows;       // Row[rows]
  int addresses;  // pointers (2, 2, keys): of two steps, for keys and values
  int spoiled;    // uint16_t (2, keys); see scrub_values
  int bias;       // float (rows or 1, bias_stride)
  int offsets;    // float[rows], if there are logit offsets
  int barriers;   // of the wgmma kernel
  int work;       // its Work
  int slot;       // bytes of a stage in one warp's ring, in the decode kernel
  int bytes;
};

struct Plan {
  int tiling;
  int splits;  // of the keys; in a paged call that merges by itself, the most
};

inline constexpr int kFanIn = 16, kMaxSplits = kFanIn * kFanIn;  // see merge.cuh

// A split writes all its rows in FP32, which many rows repay only over many steps.
constexpr int least_split_steps(int rows) { return rows > 16 ? 8 : 2; }

// Up to `most`, and no more than it takes to make the longest that short.
constexpr int splits_for(unsigned steps, int rows, unsigned most) {
  const unsigned splits = std::min(most, steps / least_split_steps(rows));
  return splits > 1 ? ceil_div(steps, ceil_div(steps, splits)) : 1;
}

constexpr bool is_same_for_all_rows(const Mask& mask) {
  return mask.strides.head == 0 && mask.strides.query == 0;
}

// The decode kernel's are heads of one query, and so divide the group.
int block_rows(const Problem& problem, const Tiling& tiling);
// For a paged call, enough for any lengths; see Work.
int64_t row_blocks(const Problem& problem, const Tiling& tiling);

// Which of keys and values are first written out as dense rows of the query's type; see expand.cu.
struct Expansion {
  bool keys = false, values = false;
  int heads = 0;  // at a time; 0 for no expansion
};
Expansion expansion_for(const Problem& problem, const Tiling& tiling);
// The problem as it then is, but for where those rows lie.
Problem expanded(Problem problem, const Expansion& expansion);

// Of a problem that needs no more expansion.
Layout layout_of(const Problem& problem, const Tiling& tiling);
bool is_possible(const Device& device, const Problem& problem, int tiling);

// Depends on shapes and alignments alone, so a call gives the same bits every time. A paged call's
// lengths are on the device, where its blocks leave out the splits that are too many for them.
Plan choose_plan(const Device& device, const Problem& problem);

// The plan that this thread's calls must use in place of the planner's, for tests and tuning.
std::optional<Plan>& forced_plan();
// That of its last call.
Plan& last_plan();

}  // namespace tq::cuda::attention
