// A step of the decode kernel in a GGML format: 16 rows by 256 columns, in a warp's registers.
//
// The tensor cores multiply bare codes, and scales meet their sums in FP32: no weight is rounded.
// Decoding a scale costs as much as four codes, so the four lanes that share a pair of rows each
// decode those of one tile: lane 4g + t those of tile t.
//
// With one token, the MMA's eight columns are given one span of 32 columns of x each, and are zero
// while the other spans are multiplied. The whole step then adds into the same accumulators, and
// lane 4g + t ends with the sums of spans 2t and 2t + 1, which are tile t. So each scale is used
// once, by the lane that has it. With more tokens, lanes pass their scales round.
#pragma once

#include "cuda/linear/decode/staging.cuh"
#include "cuda/linear/ggml/tile.cuh"

namespace tq::cuda::decode {

template <FormatId Id, DType T, bool OneToken>
class GgmlStep {
  static constexpr int kGroup = ggml::layout<Id>().group;
  static constexpr bool kHasOffsets = ggml::layout<Id>().has_offsets();
  static constexpr int kSpanColumns = 32, kSpans = kStepColumns / kSpanColumns;
  static constexpr int kSpanGroups = kSpanColumns / kGroup;
  static constexpr bool kKeepsPower = ggml::LaneTile<Id>::template kOffsetTakesPower<T>;

 public:
  static constexpr TileBytes kBytes = tile_bytes(format_of(Id));
  static constexpr bool kIsWhole = Described<Id>::kBlock % kStepColumns == 0;

  __device__ explicit GgmlStep(unsigned lane) : lane_(lane) {}

  // The lane's address for ldmatrix in the first step of x.
  __device__ const uint8_t* x_of(const Product& p, int tokens) const {
    if (!OneToken) return token_columns(p, tokens, lane_);
    return staged_x(p, 0) + lane_ % 8 * 2 * kSpanColumns + lane_ / 8 * kChunkBytes;
  }

  // Tiles past the `last` repeat it, and meet zeros in x.
  __device__ void load(const uint8_t* bodies, const uint8_t* header, int last) {
    mine_.template load_scales<ReadOnce>(bodies + min(int(lane_ % 4), last) * kBody, header, lane_);
#pragma unroll
    for (int tile = 0; tile < kStepTiles - kLoadsLate; ++tile)
      tiles_[tile].template load_codes<ReadOnce>(bodies + min(tile, last) * kBody, lane_);
    last_ = bodies + last * kBody;
  }

  __device__ void multiply(float (&sums)[4], const uint8_t* x, const fpx::Decoder&) {
    if constexpr (OneToken) multiply_one(sums, x);
    if constexpr (!OneToken) multiply_few(sums, x);
  }

  // Leaves each token's sums in its own column.
  __device__ static void finish(float (&sums)[4]) {
    if (!OneToken) return;
    sums[0] = lane_sum<4>(sums[0] + sums[1]);
    sums[2] = lane_sum<4>(sums[2] + sums[3]);
  }

 private:
  static constexpr int kBody = kBytes.body;
  // Offsets take registers, so the last tile waits for those of the first or, with high
  // bits too, of the second.
  static constexpr bool kLoadsLate = kHasOffsets && !OneToken;
  static constexpr int kLateSpan = ggml::layout<Id>().code.high.width > 0 ? 4 : 2;

  // products += the codes of one half of a span, times b.
  __device__ void multiply_codes(float (&products)[4], int span, int half, uint32_t b0,
                                 uint32_t b1) const {
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = tiles_[span / 2].template pair<T, kKeepsPower>(span % 2 * 8 + half * 4 + i);
    ptx::mma<T>(products, a, b0, b1);
  }

  __device__ void multiply_one(float (&sums)[4], const uint8_t* x) {
    float products[2][4] = {}, x_sums[kSpanGroups][4] = {};
    uint32_t b[4];
    if constexpr (kHasOffsets) {
      ptx::load_matrices(b, x);
      ggml::add_up_x<T>(x_sums[0], b[0], b[1]);
      ggml::add_up_x<T>(x_sums[kSpanGroups - 1], b[2], b[3]);
    }
#pragma unroll
    for (unsigned span = 0; span < kSpans; ++span) {
      if (span % 2 == 0) tiles_[span / 2].expand_codes(lane_);
      ptx::load_matrices(b, lane_ % 8 == span ? static_cast<const void*>(x) : &notes().zeros);
      multiply_codes(products[0], span, 0, b[0], b[1]);
      multiply_codes(products[1], span, 1, b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (kSpanGroups == 1) products[0][i] += products[1][i];
#pragma unroll
      for (int k = 0; k < kSpanGroups; ++k) {
        const int row = i / 2, group = i % 2 * kSpanGroups + k;
        sums[i] = fmaf(products[k][i], mine_.scale(row, group), sums[i]);
        if constexpr (kHasOffsets)
          sums[i] = fmaf(x_sums[k][i], mine_.template offset_for<T>(row, group), sums[i]);
      }
    }
  }

  __device__ void multiply_few(float (&sums)[4], const uint8_t* x) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if (kHasOffsets && span > 0) ptx::sync_warp();  // or ptxas would run ahead, and spill
      if (kLoadsLate && span == kLateSpan)
        tiles_[kStepTiles - 1].template load_codes<ReadOnce>(last_, lane_);
      if (span % 2 == 0) tiles_[span / 2].expand_codes(lane_);
      uint32_t b[4];
      ptx::load_matrices(b, x + span * 2 * kSpanColumns);
#pragma unroll
      for (int k = 0; k < kSpanGroups; ++k) {
        float products[4] = {}, x_sums[4] = {};
#pragma unroll
        for (int half = k; half < 2; half += kSpanGroups) {
          multiply_codes(products, span, half, b[2 * half], b[2 * half + 1]);
          if constexpr (kHasOffsets) ggml::add_up_x<T>(x_sums, b[2 * half], b[2 * half + 1]);
        }
        const int group = span % 2 * kSpanGroups + k, owner = span / 2;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          add(sums, row, products, ptx::shuffle_in_four(mine_.scale(row, group), owner));
          if constexpr (kHasOffsets)
            add(sums, row, x_sums,
                ptx::shuffle_in_four(mine_.template offset_for<T>(row, group), owner));
        }
      }
    }
  }

  __device__ static void add(float (&sums)[4], int row, const float (&terms)[4], float factor) {
    sums[2 * row] = fmaf(terms[2 * row], factor, sums[2 * row]);
    sums[2 * row + 1] = fmaf(terms[2 * row + 1], factor, sums[2 * row + 1]);
  }

  unsigned lane_;
  const uint8_t* last_;
  ggml::LaneTile<Id> tiles_[kStepTiles];  // their codes alone
  ggml::LaneTile<Id> mine_;               // its scales alone
};

}  // namespace tq::cuda::decode
