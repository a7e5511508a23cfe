// What the kernels of linear/ need of the FPx formats of one width.
#pragma once

#include "cuda/linear/matmul.cuh"

namespace tq::cuda::fpx {

template <int Bits>
struct Codec {
  static constexpr bool kIsFpx = true;
  static constexpr TileBytes kBytes{fpx_tile_bytes(Bits)};

  // sums += tiles x, for tiles that lie one after another in shared memory.
  template <DType T, int Tiles, int TokenTiles>
  __device__ static void multiply(float (&sums)[Tiles][TokenTiles][4], const uint8_t* tiles,
                                  const uint8_t* x, const Matmul& m) {
    LaneCodes<Bits> codes[Tiles];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      codes[tile].load(tiles + tile * fpx_tile_bytes(Bits), threadIdx.x % kWarpSize);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t a[Tiles][2][4];
      decode_half<T>(a, codes, m.decoder, half);
#pragma unroll
      for (int tokens = 0; tokens < TokenTiles; ++tokens) {
        uint32_t b[4];
        load_x_fragments(b, x, tokens, half);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
#pragma unroll
          for (int tile = 0; tile < Tiles; ++tile) {
            ptx::mma<T>(sums[tile][tokens], a[tile][step], b[2 * step], b[2 * step + 1]);
          }
        }
      }
    }
  }

  // A lane's eight pairs of weights in one of its two rows, without the row's scale.
  template <int Row>
  __device__ static void decode_row(float2 (&values)[8], const uint8_t* body, const uint8_t*,
                                    int lane, const Decoder& decoder) {
    LaneCodes<Bits> codes;
    codes.load(body, lane);
#pragma unroll
    for (int word = 0; word < kLaneWords; ++word)
      values[word] = decoder.values(codes.words[word], Row);
  }
};

}  // namespace tq::cuda::fpx
