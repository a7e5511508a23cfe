// Between GGML's blocks and packed tiles. Both hold the same bits, so one walk serves both ways.
#include "cuda/launch.cuh"
#include "cuda/linear/ggml/repack.h"
#include "cuda/linear/ggml/tile.cuh"

namespace tq::cuda::ggml {
namespace {

struct Repacking {
  WeightShape shape;
  Layout format;
  TileBytes bytes;
  int64_t strip_bytes;
  const uint8_t* source;
  uint8_t* destination;  // zeroed
  bool packs;

  constexpr int blocks() const { return shape.columns / shape.format.block; }

  // Bits that lie within one byte on both sides.
  __device__ void move(int64_t canonical_bit, int64_t packed_bit, int width) const {
    const uint64_t from = packs ? canonical_bit : packed_bit,
                   to = packs ? packed_bit : canonical_bit;
    destination[to / 8] |= (source[from / 8] >> from % 8 & ((1 << width) - 1)) << to % 8;
  }

  // The block at bit `canonical`, which is block `index` of row `row` of the strip at bit `strip`.
  __device__ void move_block(int64_t canonical, int64_t strip, int row, int index) const {
    const Layout& d = format;
    const int size = shape.format.block, low = d.code.low.width, high = d.code.high.width;
    for (int i = 0; i < size; ++i) {
      const int tile = (index * size + i) / kTileColumns,
                column = (index * size + i) % kTileColumns;
      const int64_t body = strip + 8 * bytes.body_at(tile);
      move(canonical + d.code.low.bit(i), body + code_bit(low, row, column), low);
      if (high)
        move(canonical + d.code.high.bit(i), body + 1024 * low + code_bit(high, row, column), high);
      if (i % d.group) continue;
      for (int kind = 0; kind < d.kinds(); ++kind) {
        for (int bit = 0; bit < d.scale.bits(); ++bit) {
          const int place = d.slot(row % 2, column / d.group, kind) + bit;
          move(canonical + d.scale_bit(i / d.group, kind, bit),
               body + 8 * scale_byte(d, row / 2, place / 8) + place % 8, 1);
        }
      }
    }
    if (!d.has_factors()) return;
    const int64_t header =
        strip + 8 * bytes.header_at(index * kTilesInHeader, shape.column_tiles());
    for (int byte = 0; byte < 2 * d.kinds(); ++byte) {
      move(canonical + 8 * (d.factors + byte), header + 8 * (2 * d.kinds() * row + byte), 8);
    }
  }
};

// A thread for each block of each pair of rows, which shares no byte with another on either side.
__global__ void repack_kernel(const __grid_constant__ Repacking r) {
  const int64_t item = thread_item() / (kTileRows / 2), strip = item / r.blocks();
  if (strip >= r.shape.matrices * r.shape.row_tiles()) return;
  const int block = item % r.blocks(), first_row = strip % r.shape.row_tiles() * kTileRows;
  const int64_t strip_bit = 8 * strip * r.strip_bytes;
  const int pair = thread_item() % (kTileRows / 2);
  for (int row = 2 * pair; row < 2 * pair + 2 && first_row + row < r.shape.rows; ++row) {
    const int64_t stack_row = strip / r.shape.row_tiles() * r.shape.rows + first_row + row;
    r.move_block((stack_row * r.blocks() + block) * r.shape.format.block_bits, strip_bit, row,
                 block);
  }
}

void repack(const Queue& queue, const WeightShape& shape, const uint8_t* source,
            uint8_t* destination, int64_t bytes, bool packs) {
  if (bytes == 0) return;
  check(cudaMemsetAsync(destination, 0, bytes, static_cast<cudaStream_t>(queue.stream)),
        "clearing memory");
  const Repacking r{shape,
                    layout_of(shape.format.id),
                    tile_bytes(shape.format),
                    shape.strip_bytes(),
                    source,
                    destination,
                    packs};
  launch<repack_kernel>(
      queue, grid_for_items(shape.matrices * shape.row_tiles() * r.blocks() * kTileRows / 2), r);
}

}  // namespace

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed) {
  repack(queue, shape, data, packed, shape.matrices * shape.row_tiles() * shape.strip_bytes(),
         true);
}

void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data) {
  repack(queue, shape, packed, data,
         shape.matrices * shape.rows * shape.format.row_bytes(shape.columns), false);
}

}  // namespace tq::cuda::ggml
