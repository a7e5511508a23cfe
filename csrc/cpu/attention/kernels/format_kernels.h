// The only loops that know a KV format. Keys and values meet in floats, so no code is compiled for
// a pairing of formats.
#pragma once

#include "cpu/attention/kernels/lanes.h"
#include "formats/kv_formats.h"

namespace tq::TQ_ISA::attention {

inline constexpr int kDecodeKeys = 32;  // in a tile
inline constexpr int kPassRows = 4;     // queries that one pass over a tile serves

// Whole blocks of `count` stored rows. Reading them prefetches as many rows of `ahead`.
struct StoredTile {
  const uint8_t* const* rows;
  const uint8_t* const* ahead;
  int count;
  int blocks;
};

using Products = F32[kDecodeKeys];  // the lanes of each add up to a query times a key
using Weights = float[kDecodeKeys];

struct FormatKernels {
  using Score = void (*)(StoredTile keys, const float* queries, int64_t stride, Products* products);

  // Writes `dim` floats, and zeros up to a whole block.
  void (*read_row)(const uint8_t* row, int dim, float* out);
  // [rows - 1]: products[r][i] += queries[r] * key i
  Score score[kPassRows];
  // The same for queries of int16, each at the start of its row; or null.
  Score score_shorts[kPassRows];
  // [rows - 1]: sums[r] = sums[r] * decays[r] + the sum of weights[r][i] * value i
  void (*weigh[kPassRows])(StoredTile values, const Weights* weights, const float* decays,
                           float* sums, int64_t stride);
};

extern const FormatKernels kFormatKernels[];

TQ_INLINE const FormatKernels& kernels_of(KvFormatId id) {
  return kFormatKernels[static_cast<int>(id)];
}

TQ_INLINE void read_floats(DType dtype, const uint8_t* row, int dim, float* out) {
  using enum KvFormatId;
  kernels_of(dtype == DType::f32 ? f32 : dtype == DType::f16 ? f16 : bf16).read_row(row, dim, out);
}

}  // namespace tq::TQ_ISA::attention
