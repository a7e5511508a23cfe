// What an instruction set offers to the drivers. This is the whole boundary between code that is
// compiled once and the code in folders named kernels, which is compiled once per instruction set.
#pragma once

#include <cstdint>

#include "common/dtype.h"
#include "common/gating.h"
#include "cpu/linear/layout.h"
#include "cpu/quantize/objective.h"
#include "formats/formats.h"

namespace tq {
struct Convolution;
}

namespace tq::cpu {

struct DeltaRun;

// A tile is the panels and tokens whose sums a kernel keeps in registers.
inline constexpr int kMaxTilePanels = 2;
inline constexpr int kMaxTileRows = kMaxTilePanels * kPanelRows;
inline constexpr int kMaxTileTokens = 12;
inline constexpr int kMaxDecodeTokens = 4;

// A chunk is the stretch of a row that one kernel call covers; an expanded one fits in L1.
inline constexpr int kMaxChunk = 512;
inline constexpr int kMaxExpandedBytes = 32 * 1024;

// Packed bytes to bring into cache while a kernel works. Each time it gets kFetchInterval weights
// further along a row, it fetches `lines` cache lines of each of a tile's panels, and moves
// `address` on. They may lie past the weight's end.
inline constexpr int kFetchInterval = 32;
struct Lookahead {
  uintptr_t address;
  int64_t panel_bytes;
  int lines;
};

// The runs of panels that a decode kernel takes side by side. A core reads memory almost half as
// fast again from four places as from one, if it turns from each to the next every few cache lines.
inline constexpr int kStreams = 4;
struct Streams {
  const uint8_t* first;
  int64_t stride;    // a stream's length in bytes
  int count;         // at most kStreams
  int64_t position;  // of the chunk, in each stream
  int rows;          // of each stream
};

// Decode's sums are (tokens, kDecodeSumsStride). The padding keeps tokens in different cache sets.
inline constexpr int kMaxDecodeRows = 1024;
inline constexpr int kDecodeSumsStride = kMaxDecodeRows + kPanelRows;

// The kernels for one format and one kind of activations. `x` is one chunk of consecutive tokens,
// `token_bytes` apart, and results are added to `sums`: for prefill, (tokens, tile_panels * 16).
struct Product {
  using Prepare = void (*)(const float* x, int blocks, uint8_t* prepared);
  using Decode = void (*)(const Streams& streams, int blocks, const uint8_t* x, float* sums);
  using Expand = void (*)(const uint8_t* const* panels, int blocks, void* expanded,
                          Lookahead& ahead);
  using Prefill = void (*)(const void* expanded, int blocks, const uint8_t* x, float* sums,
                           Lookahead& ahead);

  int block;  // weights in a block, as these kernels count them
  int chunk;  // weights in a chunk
  int token_bytes;
  int tile_panels;
  int tile_tokens;
  int decode_tokens;
  Prepare prepare;                  // one token's chunk, into the form that the kernels read
  Decode decode[kMaxDecodeTokens];  // [tokens - 1]: straight from the packed bytes
  Expand expand;                    // unpacks a tile's chunk once, for many calls of `prefill`
  Prefill prefill[kMaxTileTokens];  // [tokens - 1]
};

struct FormatKernels {
  using Rearrange = void (*)(uint8_t* block);

  Fields fields[3];
  Rearrange to_packed;     // if not null, moves bits within a block after it was interleaved
  Rearrange to_canonical;  // its inverse
  Product floats;          // its `expand` writes the weights as floats, (chunk, tile rows)
  Product int8;
  Product bfloats;  // stands in for `floats` on BF16 input, if the next is there and says so
  bool (*bfloats_pay)();
};

// Rows of sums on their way to the output: y = sums * scales + bias.
struct Finish {
  const float* sums;
  int64_t sums_stride;
  const float* scales;  // (columns,) or null
  const float* bias;    // (columns,) or null
  int64_t rows;
  int64_t columns;
  void* y;
  int64_t y_stride;
  const int32_t* y_index;  // the row of y for each row of sums; null for 0, 1, 2, ...
  DType dtype;
};

// How an expert combines its gate and up projections.
using tq::Gating;

struct KernelTable {
  // Throws for a format that has no CPU kernels, for which `find_format` gives null.
  const FormatKernels& format(FormatId) const;

  const FormatKernels* (*find_format)(FormatId);
  void (*to_floats)(const void* x, DType dtype, int64_t count, float* out);
  void (*finish)(const Finish&);
  // In place on gates: (tokens, columns), `stride` apart.
  void (*apply_gating)(Gating, float* gates, int64_t stride, const float* ups, int64_t ups_stride,
                       int tokens, int columns);
  // Of up to kConvChannels channels, from `first` on.
  void (*convolve)(const Convolution&, int64_t sequence, int first, int count);
  void (*delta_rule)(DeltaRun&, float* state);
  void (*add_scaled)(const float* x, float scale, int64_t count, float* total);
  // out: (rows,) = matrix: (rows, columns) times x: (columns,)
  void (*dot_rows)(const float* x, const void* matrix, DType dtype, int64_t rows, int64_t columns,
                   float* out);
  void (*encode_blocks)(FormatId, const float* weights, int64_t blocks, uint8_t* data);
  void (*encode_weighted)(FormatId, const WeightedRows&);
};

}  // namespace tq::cpu
