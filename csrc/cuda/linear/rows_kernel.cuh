// Decodes rows of a weight to floats: all of them for dequantize, or those named for embedding.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/linear/fpx/decode.cuh"

namespace tq::cuda {

struct RowDecoding {
  Weight weight;
  Indices ids;  // absent for all rows of all matrices
  int64_t count;
  void* out;  // (count, columns)
  DType dtype;
  fpx::Decoder decoder;
  int64_t strip_bytes = weight.shape.strip_bytes();
};

// Four threads, which stand for the four lanes that hold it, for each row of each tile.
template <class Codec>
__global__ void rows_kernel(const __grid_constant__ RowDecoding r) {
  follow_earlier_kernels();
  constexpr TileBytes bytes = Codec::kBytes;
  const WeightShape& shape = r.weight.shape;
  const int tiles = shape.column_tiles(), quarter = thread_item() % 4;
  const int64_t part = thread_item() / (4 * kTileRows);
  const int64_t first = part / tiles * kTileRows, wanted = first + thread_item() / 4 % kTileRows;
  if (first >= r.count) return;
  const int64_t index = min(wanted, r.count - 1);  // a codec needs its whole warp
  const int64_t id = r.ids ? r.ids(index) : index;
  TQ_DEVICE_ASSERT(id >= 0 && id < shape.matrices * shape.rows, "ids must name rows of the weight");

  const int row = id % shape.rows, tile = part % tiles, lane = row % kTileRows / 2 * 4 + quarter;
  const uint8_t* strip =
      r.weight.packed + (id / shape.rows * shape.row_tiles() + row / kTileRows) * r.strip_bytes;
  const uint8_t *body = strip + bytes.body_at(tile), *header = strip + bytes.header_at(tile, tiles);
  float2 values[8];
  Codec codec;
  codec.load(body, header, lane);
  if (wanted >= r.count) return;
  if (row % 2 == 0) codec.template decode_row<0>(values, r.decoder);
  if (row % 2 == 1) codec.template decode_row<1>(values, r.decoder);
  const float scale = r.weight.scales ? r.weight.scales[id] : 1;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int column = tile * kTileColumns + 8 * i + 2 * quarter;
    store_two(r.out, r.dtype, index, column, shape.columns,
              {values[i].x * scale, values[i].y * scale});
  }
}

template <class Codec>
void launch_rows(const Queue& queue, const RowDecoding& r) {
  const int64_t parts = ceil_div(r.count, kTileRows) * r.weight.shape.column_tiles();
  launch<rows_kernel<Codec>>(queue, early_grid_for_items(parts * 4 * kTileRows), r);
}

}  // namespace tq::cuda
