// A GGML format's codec; see linear/fragments.cuh.
#pragma once

#include "cuda/linear/fpx/decode.cuh"
#include "cuda/linear/ggml/tile.cuh"
#include "cuda/linear/tilings.h"

namespace tq::cuda::ggml {

template <FormatId Id>
class Codec : public LaneTile<Id> {
 public:
  static constexpr bool kIsFpx = false;
  static constexpr Range kRange = range_of(format_of(Id));
  static constexpr TileBytes kBytes = tile_bytes(format_of(Id));
  static constexpr int kGroup = layout<Id>().group;
  static constexpr bool kHasOffsets = layout<Id>().has_offsets();

  __device__ uint32_t codes(int pair, const fpx::Decoder&) const {
    return this->template pair<DType::f16>(pair);
  }

  template <DType T>
  __device__ void values(uint32_t (&a)[2][4], int half, const fpx::Decoder&,
                         const float (&shrink)[2]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = i % 2, group = (32 * half + i / 2 * 8) / kGroup;
      const float scale = this->scale(row, group) * shrink[row];
      uint32_t offsets = kMinusZeros;
      if constexpr (kHasOffsets) {
        const float offset = fmaf(kMiddle, scale, this->offset(row, group) * shrink[row]);
        offsets = ptx::round_pair<T>(offset, offset);
      }
      a[i / 4][i % 4] =
          ptx::multiply_add_pair<T>(this->template pair<T, false, kMiddle>(8 * half + i),
                                    ptx::round_pair<T>(scale, scale), offsets);
    }
  }

  // No less than the magnitude of any of a row's values, scales and offsets.
  __device__ float bound(int row) const {
    constexpr float kBeyondCodes = 1
                                   << (layout<Id>().table.exists() ? 7 : layout<Id>().code.bits());
    float largest = 0;
#pragma unroll
    for (int group = 0; group < kTileColumns / kGroup; ++group) {
      float top = fabsf(this->scale(row, group)) * kBeyondCodes;
      if constexpr (kHasOffsets) top += fabsf(this->offset(row, group));
      largest = fmaxf(largest, top);
    }
    return largest;
  }

  template <int Row>
  __device__ void decode_row(float2 (&values)[8], const fpx::Decoder& decoder) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t pair = codes(2 * i + Row, decoder);
      const float scale = this->scale(Row, 8 * i / kGroup);
      values[i] = {scale * ptx::f16_to_float(pair), scale * ptx::f16_to_float(pair >> 16)};
      if constexpr (kHasOffsets) {
        const float offset = this->offset(Row, 8 * i / kGroup);
        values[i] = {values[i].x + offset, values[i].y + offset};
      }
    }
  }

 private:
  static constexpr uint32_t kMinusZeros = 0x80008000;
  // Codes are counted from their middle. Else the rounded scale and offset would be two large terms
  // that mostly cancel, with twice the error.
  static constexpr int kMiddle = kHasOffsets ? 1 << (layout<Id>().code.bits() - 1) : 0;
};

}  // namespace tq::cuda::ggml
