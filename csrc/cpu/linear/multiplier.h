// The part of a matrix product that linear layers and experts share: preparing tokens, and
// multiplying a span of them by a range of a weight's rows.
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

// Rows of floats in memory, which are consecutive unless `index` lists them.
struct Rows {
  void* data;
  int64_t stride;  // in elements
  DType dtype;
  const int32_t* index = nullptr;

  // The part that starts at this row and column.
  Rows from(int64_t row, int64_t column) const {
    const int64_t offset = (index ? 0 : row * stride) + column;
    return {static_cast<char*>(data) + offset * size_of(dtype), stride, dtype,
            index ? index + row : nullptr};
  }
};

inline const void* advanced(const void* x, DType dtype, int64_t elements) {
  return static_cast<const char*>(x) + elements * size_of(dtype);
}

struct Layer {
  Weight weight;
  const void* bias = nullptr;  // (weight.rows,) or null
  DType bias_dtype = DType::f32;
};

// Prepared activations, (chunks, count, token_bytes). Chunk-major order makes the tokens of a
// kernel call adjacent, and successive calls read memory in sequence.
struct Tokens {
  uint8_t* data;
  int64_t count;
};

// The most tokens that share one expansion of a tile. Their sums stay in the L2 cache.
inline constexpr int kMaxSpanTokens = 256;

// Decode takes enough rows at once to make each of its streams this long, up to kMaxDecodeRows.
inline constexpr int64_t kStreamBytes = 64 << 10;

// Prefill takes this many rows through a chunk together, when the tokens outgrow kTokenCacheBytes.
inline constexpr int kBandRows = 128;
inline constexpr int64_t kTokenCacheBytes = 256 << 10;

struct Span {
  int64_t first;
  int count;
  // Whether to multiply straight from the packed bytes. That sums floats in another order, so it
  // must not depend on the number of threads.
  bool decode;
};

class Multiplier {
 public:
  Multiplier(const KernelTable& kernels, const Format& format, int64_t columns, DType input,
             bool int8);

  int tile_tokens() const { return product_.tile_tokens; }
  int64_t token_bytes() const { return chunks_ * product_.token_bytes; }
  bool decodes(int64_t tokens) const { return tokens <= product_.decode_tokens; }
  // Where best to cut ranges of rows for a span, when each thread has about `share` rows to do.
  int row_grain(int64_t tokens, int64_t share) const {
    if (!decodes(tokens)) return share >= 8 * kBandRows ? band_rows(tokens) : tile_rows();
    constexpr int kTasks = 2;  // for each thread; more end less evenly, and have shorter streams
    const int64_t panels = std::max<int64_t>(panel_count(ceil_div(share, kTasks)), 1);
    return std::min<int64_t>(panels * kPanelRows, decode_rows_);
  }
  // Whether `other`, which has as many columns, can read the tokens that this one prepares.
  bool prepares_for(const Multiplier& other) const {
    return product_.prepare == other.product_.prepare;
  }

  // The cost of multiplying rows by tokens, in the unit of threads.h.
  double work(int64_t rows, int64_t tokens) const;

  // Fills `tokens` from x: (tokens.count, columns), of the type `input`.
  void prepare_all(const Threads& threads, const void* x, Tokens tokens) const;
  void copy(Tokens from, int64_t from_index, Tokens to, int64_t to_index) const;

  // y: (span.count, rows) = the span's tokens through rows [row, row + rows) of `layer`.
  void project(const Layer& layer, int64_t row, int64_t rows, Tokens tokens, Span span,
               Rows y) const;

 private:
  struct Output;
  struct Band;
  class TileWriter;

  int tile_rows() const { return product_.tile_panels * kPanelRows; }
  int band_rows(int64_t tokens) const {
    return tokens * token_bytes() > kTokenCacheBytes ? kBandRows : tile_rows();
  }
  int blocks_in(int64_t chunk) const { return chunk + 1 < chunks_ ? chunk_blocks_ : last_blocks_; }
  uint8_t* chunk_of(Tokens tokens, int64_t chunk, int64_t index) const {
    return tokens.data + (chunk * tokens.count + index) * product_.token_bytes;
  }
  void prepare(const void* x, Tokens tokens, int64_t index) const;
  void decode_panels(const Output& output, int64_t top, int panels, Tokens tokens, Span span) const;
  void prefill_chunk(const Output& output, int64_t top, int64_t chunk, uintptr_t next,
                     Tokens tokens, Span span, uint8_t* expanded, float* sums) const;
  void prefill_band(const Output& output, int64_t top, int panels, Tokens tokens, Span span) const;

  const KernelTable& kernels_;
  DType input_;
  const Product& product_;
  int64_t columns_;
  int64_t chunks_;
  int64_t panel_bytes_;
  int chunk_bytes_;   // of one panel
  int chunk_blocks_;  // in every chunk but the last
  int last_blocks_;
  int decode_rows_;
};

}  // namespace tq::cpu
