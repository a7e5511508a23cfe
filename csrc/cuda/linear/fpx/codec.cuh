// The codec of the FPx formats of one width; see linear/fragments.cuh. Its codes are its values,
// since a row's scale waits for the epilogue.
#pragma once

#include "cuda/linear/fpx/decode.cuh"
#include "cuda/linear/tilings.h"

namespace tq::cuda::fpx {

template <int Bits>
class Codec {
 public:
  static constexpr bool kIsFpx = true, kHasOffsets = false;
  static constexpr Range kRange = Range::all;
  static constexpr TileBytes kBytes{fpx_tile_bytes(Bits)};
  static constexpr int kGroup = 32;

  template <class Reader = Read>
  __device__ void load(const uint8_t* body, const uint8_t*, unsigned lane) {
    codes_.template load<Reader>(body, lane);
  }

  __device__ void move_to_front(int half) {
#pragma unroll
    for (int i = 0; i < 4; ++i) codes_.words[i] = half ? codes_.words[4 + i] : codes_.words[i];
  }

  __device__ uint32_t codes(int pair, const Decoder& decoder) const {
    return decoder.pair<DType::f16>(codes_.words[pair / 2], pair % 2);
  }
  __device__ static float scale(int, int) { return 1; }

  template <DType T>
  __device__ void values(uint32_t (&a)[2][4], int half, const Decoder& decoder,
                         const float (&)[2] = {}) const {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      a[i / 4][i % 4] = decoder.pair<T>(codes_.words[4 * half + i / 2], i % 2);
  }

  template <int Row>
  __device__ void decode_row(float2 (&values)[8], const Decoder& decoder) const {
#pragma unroll
    for (int word = 0; word < kLaneWords; ++word)
      values[word] = decoder.values(codes_.words[word], Row);
  }

 private:
  LaneCodes<Bits> codes_;
};

}  // namespace tq::cuda::fpx
