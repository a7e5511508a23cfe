// The shapes that the tiled matmul kernels are compiled in. plan.cpp chooses among them.
#pragma once

#include <algorithm>

#include "cuda/device.h"
#include "cuda/linear/weight.h"

namespace tq::cuda {

enum class Engine { mma, wgmma };

// What a kernel multiplies x by; fragments.cuh has each.
enum class Use {
  forward,   // the weight's transpose, in 16 bits
  exact,     // the same with no weight rounded, for the two FP16 terms of an FP32 x
  backward,  // the weight itself, in 16 bits
};

// How many of the tilings a format is compiled in. GGML's scales take registers, and its many
// formats make each tiling dear to compile; those with no encoder, which are rarer, get the fewest.
enum class Range { few, most, all };

constexpr Range range_of(const Format& format) {
  return format.is_fpx() ? Range::all : format.has_encoder() ? Range::most : Range::few;
}

inline constexpr int kTileTokens = 8;                         // columns of one MMA
inline constexpr int kStepStrips = kTileColumns / kTileRows;  // that the backward product adds up

// A block computes tokens x rows() of y. Its warps form a grid of row_warps x column_warps, and
// each takes warp_tiles runs of 16 rows, over 64 columns of x, from every stage of the pipeline.
struct Tiling {
  Use use;
  Engine engine;
  int tokens;
  int warp_tiles;
  int row_warps;
  int column_warps;
  int stages;
  int resident;  // registers are capped so that this many blocks fit a multiprocessor
  Range least = Range::few;

  constexpr bool serves(Range range) const { return range >= least; }
  constexpr int terms() const { return use == Use::exact ? 2 : 1; }  // tokens of one row of x
  constexpr int threads() const { return row_warps * column_warps * kWarpSize; }
  constexpr int row_tiles() const { return row_warps * warp_tiles; }
  constexpr int rows() const { return row_tiles() * kTileRows; }

  constexpr int64_t blocks(int64_t y_tokens, int64_t y_rows) const {
    return ceil_div(y_tokens, tokens) * ceil_div(y_rows, rows());
  }

  // The copy engine brings bodies in boxes of so many strips: forward, one box for each half of the
  // rows, which may be gate and up; backward, one for each column of tiles.
  constexpr int box_strips() const { return use == Use::backward ? kStepStrips : row_tiles() / 2; }
  constexpr int boxes() const { return row_tiles() / box_strips(); }
  constexpr int box_bytes(TileBytes bytes) const {
    return round_up(box_strips() * bytes.body, 128);
  }

  constexpr int x_stage_bytes() const { return column_warps * tokens * kTileColumns * 2; }
  constexpr int weight_stage_bytes(TileBytes bytes) const {
    return engine == Engine::wgmma ? boxes() * box_bytes(bytes) + row_tiles() * bytes.header
                                   : column_warps * row_tiles() * bytes.staged();
  }
  // Without cp.async more than two stages would hide nothing.
  constexpr int stages_at(Level level) const { return level >= Level::sm80 ? stages : 2; }

  // Floats from one token's sums to the next; the padding spreads a fragment over all banks.
  constexpr int sums_stride() const { return rows() + 4; }

  // The stages and, once they are done with, the sums lie in the same memory.
  constexpr int buffer_bytes(TileBytes bytes, Level level) const {
    return std::max(stages_at(level) * (x_stage_bytes() + weight_stage_bytes(bytes)),
                    column_warps * tokens * sums_stride() * 4);
  }
  // wgmma's two barriers a stage follow the buffer.
  constexpr int shared_bytes(TileBytes bytes, Level level) const {
    return buffer_bytes(bytes, level) + (engine == Engine::wgmma ? stages * 16 : 0);
  }
};

inline constexpr Tiling kTilings[] = {
    {Use::forward, Engine::mma, 16, 2, 2, 4, 3, 2},                   //  64 rows
    {Use::forward, Engine::mma, 16, 2, 4, 2, 4, 3, Range::all},       // 128
    {Use::forward, Engine::mma, 32, 2, 4, 2, 3, 2, Range::most},      // 128
    {Use::forward, Engine::mma, 64, 2, 4, 1, 3, 2},                   // 128
    {Use::forward, Engine::mma, 64, 2, 8, 1, 4, 1, Range::all},       // 256
    {Use::forward, Engine::wgmma, 32, 1, 8, 1, 8, 2, Range::most},    // 128
    {Use::forward, Engine::wgmma, 64, 1, 8, 1, 6, 2},                 // 128
    {Use::forward, Engine::wgmma, 64, 2, 8, 1, 8, 1, Range::all},     // 256
    {Use::forward, Engine::wgmma, 96, 2, 8, 1, 7, 1, Range::all},     // 256
    {Use::forward, Engine::wgmma, 128, 2, 8, 1, 6, 1},                // 256
    {Use::forward, Engine::wgmma, 160, 2, 8, 1, 5, 1, Range::most},   // 256
    {Use::exact, Engine::mma, 8, 2, 1, 8, 3, 2},                      //  32
    {Use::exact, Engine::mma, 48, 2, 4, 1, 3, 2},                     // 128
    {Use::backward, Engine::mma, 64, 2, 4, 1, 3, 2},                  // 128
    {Use::backward, Engine::wgmma, 128, 2, 8, 1, 6, 1, Range::most},  // 256
};
inline constexpr int kTilingCount = std::size(kTilings);

}  // namespace tq::cuda
