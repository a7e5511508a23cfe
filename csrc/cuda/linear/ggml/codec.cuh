// What the kernels of linear/ need of a GGML format.
//
// The tensor cores multiply x by the bare codes, which are exact in FP16 and BF16, one group at a
// time. Scales and offsets then meet the sums in FP32, so no weight is ever rounded, and none can
// overflow.
#pragma once

#include "cuda/linear/ggml/tile.cuh"
#include "cuda/linear/matmul.cuh"

namespace tq::cuda::ggml {

template <FormatId Id>
struct Codec {
  static constexpr bool kIsFpx = false;
  static constexpr TileBytes kBytes = tile_bytes(format_of(Id));
  static constexpr int kGroup = layout<Id>().group, kSteps = kGroup / 16;
  static constexpr bool kHasOffsets = layout<Id>().has_offsets();

  // sums += tiles x, for tiles that lie one after another in shared memory.
  template <DType T, int Tiles, int TokenTiles>
  __device__ static void multiply(float (&sums)[Tiles][TokenTiles][4], const uint8_t* tiles,
                                  const uint8_t* x, const Matmul&) {
    const unsigned lane = threadIdx.x % kWarpSize;
    LaneTile<Id> mine[Tiles];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile) {
      constexpr TileBytes bytes = kBytes;
      const uint8_t* body = tiles + tile * bytes.staged();
      mine[tile].load(body, body + bytes.body, lane);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Group groups[32 / kGroup][Tiles];
#pragma unroll
      for (int i = 0; i < 32 / kGroup * Tiles; ++i) {
        groups[i / Tiles][i % Tiles].template decode<T>(mine[i % Tiles],
                                                        half * 32 / kGroup + i / Tiles);
      }
#pragma unroll
      for (int tokens = 0; tokens < TokenTiles; ++tokens) {
        // No MMA waits for another, so ptxas would start them all, and spill their products.
        if (TokenTiles > 2) ptx::sync_warp();
        uint32_t b[4];
        load_x_fragments(b, x, tokens, half);
#pragma unroll
        for (int group = 0; group < 32 / kGroup; ++group) {
          float x_sums[4] = {};
          if constexpr (kHasOffsets) add_up<T>(x_sums, b + 2 * group);
#pragma unroll
          for (int tile = 0; tile < Tiles; ++tile) {
            groups[group][tile].template accumulate<T>(sums[tile][tokens], b + 2 * group, x_sums);
          }
        }
      }
    }
  }

  // A lane's eight pairs of weights in one of its two rows.
  template <int Row>
  __device__ static void decode_row(float2 (&values)[8], const uint8_t* body, const uint8_t* header,
                                    int lane, const fpx::Decoder&) {
    LaneTile<Id> tile;
    tile.load(body, header, lane);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t codes = tile.template pair<DType::f16>(2 * i + Row);
      const float scale = tile.scale(Row, 8 * i / kGroup);
      values[i] = {scale * ptx::f16_to_float(codes), scale * ptx::f16_to_float(codes >> 16)};
      if constexpr (kHasOffsets) {
        const float offset = tile.offset(Row, 8 * i / kGroup);
        values[i] = {values[i].x + offset, values[i].y + offset};
      }
    }
  }

 private:
  template <DType T>
  __device__ static void add_up(float (&x_sums)[4], const uint32_t* b) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) add_up_x<T>(x_sums, b[2 * step], b[2 * step + 1]);
  }

  struct Group {
    uint32_t a[kSteps][4];
    float scales[2], offsets[2];

    template <DType T>
    __device__ void decode(const LaneTile<Id>& tile, int group) {
      constexpr bool kKeepsPower = LaneTile<Id>::template kOffsetTakesPower<T>;
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i)
        a[i / 4][i % 4] = tile.template pair<T, kKeepsPower>(4 * kSteps * group + i);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scales[row] = tile.scale(row, group);
        if constexpr (kHasOffsets) offsets[row] = tile.template offset_for<T>(row, group);
      }
    }

    template <DType T>
    __device__ void accumulate(float (&sums)[4], const uint32_t* b,
                               const float (&x_sums)[4]) const {
      float products[4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        ptx::mma<T>(products, a[step], b[2 * step], b[2 * step + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(products[i], scales[i / 2], sums[i]);
        if constexpr (kHasOffsets) sums[i] = fmaf(x_sums[i], offsets[i / 2], sums[i]);
      }
    }
  };
};

}  // namespace tq::cuda::ggml
