// An FPx weight in the GPU's layout: tiles of 16 rows by 64 columns, in row-major order, padded
// with zero codes. tile.cuh describes the inside of a tile.
#pragma once

#include <cstdint>

#include "common/formats.h"

namespace tq::cuda::fpx {

inline constexpr int kTileRows = 16;
inline constexpr int kTileColumns = 64;

template <class A, class B>
constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

constexpr int tile_bytes(int bits) { return kTileRows * kTileColumns * bits / 8; }

// The sizes of a stack of weight matrices.
struct WeightShape {
  Format format;
  int64_t matrices;
  int rows;     // out_features
  int columns;  // in_features

  constexpr int bits() const { return format.block_bits; }
  constexpr int row_tiles() const { return ceil_div(rows, kTileRows); }
  constexpr int column_tiles() const { return ceil_div(columns, kTileColumns); }
  constexpr int64_t tiles() const { return matrices * row_tiles() * column_tiles(); }
};

}  // namespace tq::cuda::fpx
