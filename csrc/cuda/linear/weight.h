// A weight in the GPU's layout. It is cut into tiles of 16 rows by 64 columns, padded with zeros.
// A strip holds 16 rows: the bodies of its tiles in order, then a header for every four of them if
// the format has blocks of 256, then for GGML a tail, with the range of each row in a byte.
// fpx/tile.cuh and ggml/tile.cuh describe the inside of a tile.
#pragma once

#include <cstdint>

#include "cuda/device.h"
#include "cuda/formats/common/layouts.h"
#include "formats/formats.h"

namespace tq::cuda {

inline constexpr int kTileRows = 16;
inline constexpr int kTileColumns = 64;
inline constexpr int kTilesInHeader = 4;

struct TileBytes {
  int body;
  int header = 0;

  constexpr int stored() const { return body + header / kTilesInHeader; }
  constexpr int staged() const { return body + header; }  // in shared memory, each has a header

  // Offsets within a strip of `tiles`.
  constexpr int64_t body_at(int tile) const { return int64_t{tile} * body; }
  constexpr int64_t header_at(unsigned tile, int tiles) const {
    return body_at(tiles) + tile / kTilesInHeader * header;
  }
  constexpr int64_t tail_at(int tiles) const { return int64_t{tiles} * stored(); }
};

constexpr int fpx_tile_bytes(int bits) { return kTileRows * kTileColumns * bits / 8; }

constexpr TileBytes tile_bytes(const Format& format) {
  if (format.is_fpx()) return {fpx_tile_bytes(format.block_bits)};
  const ggml::Layout layout = ggml::layout_of(format.id);
  return {layout.body_bytes(), layout.header_bytes()};
}

// The sizes of a stack of weight matrices.
struct WeightShape {
  Format format;
  int64_t matrices;
  int rows;     // out_features
  int columns;  // in_features

  constexpr int row_tiles() const { return ceil_div(rows, kTileRows); }
  constexpr int column_tiles() const { return ceil_div(columns, kTileColumns); }
  constexpr int64_t tiles() const { return matrices * row_tiles() * column_tiles(); }
  constexpr int64_t strip_bytes() const {
    return tile_bytes(format).tail_at(column_tiles()) + (format.is_fpx() ? 0 : kTileRows);
  }
};

struct Weight {
  WeightShape shape;
  const uint8_t* packed;  // aligned to 16 bytes
  const float* scales;    // (matrices, rows), or null for a format with none
};

}  // namespace tq::cuda
