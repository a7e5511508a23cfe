// The shapes that the tensor-core kernels are compiled in. plan.cpp chooses among them.
#pragma once

#include <algorithm>

#include "cuda/device.h"
#include "cuda/linear/weight.h"

namespace tq::cuda {

enum class Engine { mma, wgmma };
// GGML's scales take registers, and its 13 formats make each tiling dear to compile.
enum class Family { fpx, ggml, both };

inline constexpr int kTileTokens = 8;  // columns of one MMA
inline constexpr int kFp32Tokens = 8;  // of a block of the kernel that has no tiling

// A block computes tokens x rows() of y. Its warps form a grid of row_warps x column_warps, and
// each takes warp_tiles tiles, one above the other, from every stage of the pipeline.
struct Tiling {
  Engine engine;
  int tokens;
  int warp_tiles;
  int row_warps;
  int column_warps;
  int stages;
  int resident;  // registers are capped so that this many blocks fit a multiprocessor
  Family family = Family::fpx;

  constexpr bool serves(bool is_fpx) const {
    return family != (is_fpx ? Family::ggml : Family::fpx);
  }
  constexpr int threads() const { return row_warps * column_warps * kWarpSize; }
  constexpr int row_tiles() const { return row_warps * warp_tiles; }
  constexpr int rows() const { return row_tiles() * kTileRows; }

  constexpr int64_t blocks(int64_t y_tokens, int y_rows) const {
    return ceil_div(y_tokens, tokens) * ceil_div(y_rows, rows());
  }

  constexpr int x_stage_bytes() const { return column_warps * tokens * kTileColumns * 2; }
  constexpr int weight_stage_bytes(int tile_bytes) const {
    return column_warps * row_tiles() * tile_bytes;
  }
  // Without cp.async more than two stages would hide nothing.
  constexpr int stages_at(Level level) const { return level >= Level::sm80 ? stages : 2; }

  // Floats from one token's sums to the next; the padding spreads a fragment over all banks.
  constexpr int sums_stride() const { return rows() + 4; }

  // The stages and, once they are done with, the sums lie in the same memory.
  constexpr int buffer_bytes(int tile_bytes, Level level) const {
    return std::max(stages_at(level) * (x_stage_bytes() + weight_stage_bytes(tile_bytes)),
                    column_warps * tokens * sums_stride() * 4);
  }
  // wgmma's two barriers a stage follow the buffer.
  constexpr int shared_bytes(int tile_bytes, Level level) const {
    return buffer_bytes(tile_bytes, level) + (engine == Engine::wgmma ? stages * 16 : 0);
  }
};

inline constexpr Tiling kTilings[] = {
    {Engine::mma, 8, 2, 1, 8, 4, 2, Family::both},   //  32 rows
    {Engine::mma, 8, 2, 2, 4, 4, 3},                 //  64
    {Engine::mma, 16, 2, 2, 4, 4, 2},                //  64
    {Engine::mma, 16, 2, 4, 2, 4, 3},                // 128
    {Engine::mma, 32, 2, 4, 2, 4, 2},                // 128
    {Engine::mma, 64, 2, 4, 1, 3, 2, Family::both},  // 128
    {Engine::mma, 64, 2, 8, 1, 4, 1},                // 256
    {Engine::mma, 8, 4, 1, 8, 3, 2, Family::ggml},   // 64
    {Engine::mma, 16, 2, 2, 2, 4, 3, Family::ggml},  // 64
    {Engine::mma, 32, 2, 4, 1, 4, 2, Family::ggml},  // 128
    {Engine::wgmma, 32, 1, 8, 1, 8, 2},              // 128
    {Engine::wgmma, 64, 1, 8, 1, 7, 2},              // 128
    {Engine::wgmma, 64, 2, 8, 1, 8, 1},              // 256
    {Engine::wgmma, 96, 2, 8, 1, 7, 1},              // 256
    {Engine::wgmma, 128, 1, 8, 1, 8, 1},             // 128
    {Engine::wgmma, 128, 2, 8, 1, 6, 1},             // 256
    {Engine::wgmma, 160, 2, 8, 1, 6, 1},             // 256
};
inline constexpr int kTilingCount = std::size(kTilings);

}  // namespace tq::cuda
