// Writes the tail of each packed strip: the Fp16Scaling of its rows. With it no weight overflows
// FP16 on its way to the MMA, and small ones keep their precision.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/linear/ggml/codec.cuh"
#include "cuda/scaling.cuh"

namespace tq::cuda::ggml {

struct Strips {
  uint8_t* packed;
  int64_t count, bytes;
  int tiles;
};

// A warp for each strip. The four lanes of a pair of rows take its tiles in turn.
template <class Codec>
__global__ void ranges_kernel(const Strips s) {
  constexpr TileBytes bytes = Codec::kBytes;
  if (thread_item() / kWarpSize >= s.count) return;
  uint8_t* strip = s.packed + thread_item() / kWarpSize * s.bytes;
  const int lane = threadIdx.x % kWarpSize;
  float bounds[2] = {};
#pragma unroll 1
  for (int tile = lane % 4; tile < s.tiles; tile += 4) {
    Codec codec;
    codec.template load_scales<Read>(strip + bytes.body_at(tile),
                                     strip + bytes.header_at(tile, s.tiles), lane);
    bounds[0] = fmaxf(bounds[0], codec.bound(0)), bounds[1] = fmaxf(bounds[1], codec.bound(1));
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Fp16Scaling scaling = Fp16Scaling::of(lane_maximum<4>(bounds[row]));
    if (lane % 4 == 0) strip[bytes.tail_at(s.tiles) + lane / 4 * 2 + row] = scaling.exponent;
  }
}

template <class Codec>
void write_ranges(const Queue& queue, const WeightShape& shape, uint8_t* packed) {
  const Strips s{packed, shape.matrices * shape.row_tiles(), shape.strip_bytes(),
                 shape.column_tiles()};
  launch<ranges_kernel<Codec>>(queue, grid_for_items(s.count * kWarpSize), s);
}

}  // namespace tq::cuda::ggml
