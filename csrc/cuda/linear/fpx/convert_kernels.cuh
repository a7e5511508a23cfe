// Between packed tiles and the canonical bit stream.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/linear/fpx/tile.cuh"

namespace tq::cuda::fpx {

struct Conversion {
  WeightShape shape;
  const uint8_t* source;
  uint8_t* destination;
};

// Where a tile lies in the stack of matrices.
struct TilePlace {
  int64_t first_row;  // counted through all matrices
  int rows;           // that are no padding
  int first_column;

  __device__ TilePlace(const WeightShape& shape, int64_t tile) {
    const int64_t strip = tile / shape.column_tiles();
    const int row = strip % shape.row_tiles() * kTileRows;
    first_row = strip / shape.row_tiles() * shape.rows + row;
    rows = min(kTileRows, shape.rows - row);
    first_column = tile % shape.column_tiles() * kTileColumns;
  }
};

template <int Bits>
__device__ uint32_t read_code(const uint8_t* stream, int column) {
  const int64_t bit = int64_t{column} * Bits;
  const uint32_t next = bit % 8 + Bits > 8 ? stream[bit / 8 + 1] : 0;
  return (stream[bit / 8] | next << 8) >> bit % 8 & ((1 << Bits) - 1);
}

// A thread for each lane of each tile.
template <int Bits>
__global__ void pack_kernel(const Conversion c) {
  const int64_t tile = thread_item() / kWarpSize;
  const int lane = thread_item() % kWarpSize;
  if (tile >= c.shape.tiles()) return;
  const TilePlace place(c.shape, tile);
  const int64_t row_bytes = c.shape.format.row_bytes(c.shape.columns);
  LaneCodes<Bits> codes = {};
#pragma unroll
  for (int i = 0; i < kLaneWords * 4; ++i) {
    const int word = i / 4, byte = i % 4;
    const int row = code_row(lane, byte),
              column = place.first_column + code_column(lane, word, byte);
    if (row >= place.rows || column >= c.shape.columns) continue;
    const uint32_t code = read_code<Bits>(c.source + (place.first_row + row) * row_bytes, column);
    codes.words[word] |= code << (8 * byte + 8 - Bits);
  }
  codes.store(c.destination + tile * fpx_tile_bytes(Bits), lane);
}

// A thread for each row of each tile. Its eight columns of a word fill `Bits` whole bytes.
template <int Bits>
__global__ void unpack_kernel(const Conversion c) {
  const int64_t tile = thread_item() / kTileRows;
  const int row = thread_item() % kTileRows;
  if (tile >= c.shape.tiles()) return;
  const TilePlace place(c.shape, tile);
  if (row >= place.rows) return;
  uint64_t groups[kLaneWords] = {};
  for (int lane = row / 2 * 4; lane < row / 2 * 4 + 4; ++lane) {
    LaneCodes<Bits> codes;
    codes.load(c.source + tile * fpx_tile_bytes(Bits), lane);
#pragma unroll
    for (int i = 0; i < kLaneWords * 2; ++i) {
      const int word = i / 2, byte = row % 2 * 2 + i % 2;
      const uint64_t code = (codes.words[word] >> 8 * byte & 0xff) >> (8 - Bits);
      groups[word] |= code << code_column(lane, 0, byte) * Bits;
    }
  }
  const int64_t row_bytes = c.shape.format.row_bytes(c.shape.columns);
  const int64_t first_byte = int64_t{place.first_column} / 8 * Bits;
  uint8_t* stream = c.destination + (place.first_row + row) * row_bytes;
#pragma unroll
  for (int i = 0; i < kLaneWords * Bits; ++i) {
    if (first_byte + i < row_bytes) stream[first_byte + i] = groups[i / Bits] >> 8 * (i % Bits);
  }
}

}  // namespace tq::cuda::fpx
