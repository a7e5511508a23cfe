// A step of the decode kernel in the FPx formats of one width; see ggml_step.cuh. A row has one
// scale, which waits for the epilogue.
#pragma once

#include "cuda/linear/decode/staging.cuh"
#include "cuda/linear/fpx/codec.cuh"

namespace tq::cuda::decode {

template <int Bits, DType T>
class FpxStep {
 public:
  static constexpr TileBytes kBytes{fpx_tile_bytes(Bits)};
  static constexpr bool kIsWhole = false;

  __device__ explicit FpxStep(unsigned lane) : lane_(lane) {}

  __device__ const uint8_t* x_of(const Product& p, int tokens) const {
    return token_columns(p, tokens, lane_);
  }

  __device__ void load(const uint8_t* bodies, const uint8_t*, int last) {
#pragma unroll
    for (int tile = 0; tile < kStepTiles; ++tile) {
      tiles_[tile].template load<ReadOnce>(bodies + min(tile, last) * kBytes.body, nullptr, lane_);
    }
  }

  __device__ void multiply(float (&sums)[4], const uint8_t* x, const fpx::Decoder& decoder) const {
    float others[4] = {};  // a second chain of MMAs
#pragma unroll
    for (int half = 0; half < 2 * kStepTiles; ++half) {
      uint32_t a[2][4], b[4];
      tiles_[half / 2].template values<T>(a, half % 2, decoder);
      ptx::load_matrices(b, x + half * kTileColumns);
      ptx::mma<T>(sums, a[0], b[0], b[1]);
      ptx::mma<T>(others, a[1], b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += others[i];
  }

  __device__ static void finish(float (&)[4]) {}

 private:
  unsigned lane_;
  fpx::Codec<Bits> tiles_[kStepTiles];
};

}  // namespace tq::cuda::decode
