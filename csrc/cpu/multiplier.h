// The part of a matrix product that linear layers and experts share: preparing tokens, and
// multiplying some of them by one tile of a weight's rows.
#pragma once

#include <cstdint>

#include "cpu/kernel_table.h"
#include "cpu/threads.h"

namespace tq::cpu {

// What a driver runs on.
struct Machine {
  const KernelTable& kernels;
  Threads threads;
};

// Prepared activations, (chunks, count, token_bytes). Chunk-major order makes the tokens of a
// kernel call adjacent, and successive calls read memory in sequence.
struct Tokens {
  uint8_t* data;
  int64_t count;
};

// The most tokens that share one expansion of a tile. Their sums stay in the L2 cache.
inline constexpr int kMaxTaskTokens = 256;

struct alignas(64) TileSums {
  float values[kMaxTaskTokens * kMaxTileRows];  // (tokens, tile_rows())
};

class Multiplier {
 public:
  Multiplier(const KernelTable& kernels, const Format& format, int64_t columns, bool int8);

  int tile_rows() const { return product_.tile_panels * kPanelRows; }
  int tile_tokens() const { return product_.tile_tokens; }
  int64_t token_bytes() const { return chunks_ * product_.token_bytes; }

  // Whether this few tokens are best multiplied straight from the packed bytes.
  bool decodes(int64_t tokens) const { return tokens <= product_.decode_tokens; }

  // The costs of preparing tokens and of multiplying rows by them, in the unit of threads.h.
  double prepare_work(int64_t tokens) const { return 4.0 * tokens * columns_; }
  double work(int64_t rows, int64_t tokens) const;

  // Makes token `index` of `tokens` from x: (columns,).
  void prepare(const void* x, DType dtype, Tokens tokens, int64_t index) const;

  // Sets `sums` to tokens [first, first + count) times rows [row, row + rows) of `weight`, before
  // row scales. `row` starts a panel, and `rows` is at most tile_rows().
  void multiply(const Weight& weight, int64_t row, int rows, Tokens tokens, int64_t first,
                int count, bool decode, float* sums) const;

 private:
  int blocks_in(int64_t chunk) const;
  uint8_t* chunk_of(Tokens tokens, int64_t chunk, int64_t index) const;
  void decode_panel(const uint8_t* panel, Tokens tokens, int64_t first, int count,
                    float* sums) const;
  void prefill_tile(const uint8_t* tile, int panels, Tokens tokens, int64_t first, int count,
                    float* sums) const;

  const KernelTable& kernels_;
  const Product& product_;
  int64_t columns_;
  int64_t chunks_;
  int64_t panel_bytes_;
  int chunk_bytes_;   // of one panel
  int chunk_blocks_;  // in every chunk but the last
  int last_blocks_;
};

}  // namespace tq::cpu
