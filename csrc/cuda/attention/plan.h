// The shapes that the attention kernels are compiled in, and the choice among them.
#pragma once

#include <algorithm>
#include <optional>

#include "cuda/attention/formats.h"
#include "cuda/attention/ops.h"

namespace tq::cuda::attention {

// A row is one query of one head. The heads that share a KV head are neighbours, so that a block
// of rows reads their keys once, and one token fills as many rows as there are heads in a group.
//
// Warps form a grid of row_warps x key_warps, and each takes warp_tiles x 16 rows by warp_keys
// keys.
struct Tiling {
  int dim;  // head sizes are padded to this
  int warp_tiles;
  int row_warps;
  int key_warps;
  int warp_keys;
  int resident;  // registers are capped so that this many blocks fit a multiprocessor

  // Turing and Blackwell need more registers, and most lack the shared memory for a fourth block.
  constexpr int resident_at(Level level) const {
    return level == Level::sm80 || level == Level::sm90a ? resident : std::min(resident, 3);
  }
  constexpr int rows() const { return 16 * warp_tiles * row_warps; }
  constexpr int keys() const { return key_warps * warp_keys; }
  constexpr int threads() const { return row_warps * key_warps * kWarpSize; }
  // Rows of a tile in shared memory are padded, so that eight of them cover all banks.
  constexpr int row_bytes() const { return 2 * dim + 16; }
  constexpr int bias_stride() const { return keys() + 8; }
};

// For each size, from the most rows to the fewest. Those that split keys are for decoding.
inline constexpr Tiling kTilings[] = {
    {64, 2, 4, 1, 64, 2},  {64, 1, 1, 4, 16, 4},                          //
    {128, 2, 4, 1, 64, 2}, {128, 1, 4, 1, 32, 3}, {128, 1, 1, 4, 16, 4},  //
    {256, 1, 8, 1, 64, 1}, {256, 1, 4, 1, 32, 2}, {256, 1, 1, 2, 16, 4},
};
inline constexpr int kTilingCount = std::size(kTilings);

// The kernel on the FMA units, which takes every problem.
inline constexpr int kFp32Tiling = kTilingCount;
inline constexpr int kFp32Rows = 16, kFp32Keys = 32, kFp32Columns = 128, kFp32Threads = 128;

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
  int bytes;
};

struct Plan {
  int tiling;
  int splits;  // of the keys; in a paged call that merges by itself, the most
};

inline constexpr int kFanIn = 16, kMaxSplits = kFanIn * kFanIn;  // see merge.cuh

// The kernels for few rows, which decoding takes, merge their splits and rotate their output. With
// more rows, that is too much for one block, and other kernels follow.
constexpr bool merges_itself(int tiling) {
  return tiling == kFp32Tiling || kTilings[tiling].rows() <= 16;
}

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

// For a paged call, enough for any lengths; see Work.
int64_t row_blocks(const Problem& problem, int rows);

Layout layout_of(const Problem& problem, int tiling);
bool is_possible(const Device& device, const Problem& problem, int tiling);

// Depends on shapes and alignments alone, so a call gives the same bits every time. A paged call's
// lengths are on the device, where its blocks leave out the splits that are too many for them.
Plan choose_plan(const Device& device, const Problem& problem);

// The plan that this thread's calls must use in place of the planner's, for tests and tuning.
std::optional<Plan>& forced_plan();
// That of its last call.
Plan& last_plan();

}  // namespace tq::cuda::attention
