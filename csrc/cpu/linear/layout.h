// The packed layout of a weight, the same on every CPU.
//
// Rows are taken 16 at a time, into a panel. A panel is a sequence of blocks, and each holds the
// canonical block of its 16 rows, interleaved field by field. For q4_0 (d: 2 bytes, q0..q3: 4
// each):
//
//   canonical, one row:  | d | q0 | q1 | q2 | q3 |
//   packed, 16 rows:     | d of rows 0..15 | q0 of rows 0..15 | ... | q3 of rows 0..15 |
//
// So a vector load gives one row to each 32-bit lane, with four consecutive weights in it, and a
// dot product needs no horizontal sum. Rows past the last, and FPx weights past the last, are zero.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/formats.h"

namespace tq::cpu {

inline constexpr int kPanelRows = 16;
inline constexpr int kFpxBlock = 32;

// `count` consecutive fields of `width` bytes in a canonical block.
struct Fields {
  int width;
  int count;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr int block_weights(const Format& format) {
  return format.is_fpx() ? kFpxBlock : format.block;
}

// The bytes that one row has in a block.
constexpr int block_bytes(const Format& format) {
  return static_cast<int>(format.row_bytes(block_weights(format)));
}

inline constexpr int kMaxBlockBytes = [] {
  int most = 0;
  for (const Format& format : kFormats) most = std::max(most, block_bytes(format));
  return most;
}();

constexpr int64_t panel_count(int64_t out_features) { return ceil_div(out_features, kPanelRows); }

constexpr int64_t panel_bytes(const Format& format, int64_t in_features) {
  return ceil_div(in_features, block_weights(format)) * block_bytes(format) * kPanelRows;
}

// One packed matrix.
struct Weight {
  const Format* format;
  const uint8_t* packed;  // (panel_count(rows), panel_bytes(*format, columns))
  const float* scales;    // (rows,), or null for a format with none
  int64_t rows;
  int64_t columns;

  // Matrix `index` of a stack that starts with this one.
  Weight in_stack(int64_t index) const {
    const int64_t bytes = panel_count(rows) * panel_bytes(*format, columns);
    return {format, packed + index * bytes, scales ? scales + index * rows : nullptr, rows,
            columns};
  }
};

}  // namespace tq::cpu
