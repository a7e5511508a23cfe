// Turns the tiles of a stage into the A fragments of one warp, for the mma.sync and wgmma loops.
//
// All that these know of a format is its codec, which holds one lane's share of a tile: 16 pairs,
// where pair 2j + r is row 2g + r at columns 8j + 2t and 8j + 2t + 1, in lane 4g + t. It has
//
//   load(body, header, lane)
//   values<T>(a, half, decoder, shrink)   32 columns as two fragments of type T, each row times its
//                                         `shrink`; FPx leaves out that and the row's scale
//   move_to_front(half)                   makes half 0 of a half that is known only at run time
//   codes(pair, decoder)                  bare and exact, in FP16
//   scale(row, group), offset(row, group) in FP32, for each kGroup columns
//   decode_row<Row>(values, decoder)      a row's eight pairs in FP32
#pragma once

#include "cuda/linear/ggml/tile.cuh"
#include "cuda/linear/matmul.cuh"
#include "cuda/scaling.cuh"

namespace tq::cuda {

// The Fp16Scaling of a lane's two rows of a strip, where the weights need one.
template <class Codec, DType T>
class RowRanges {
  static constexpr bool kIsNeeded = !Codec::kIsFpx && T == DType::f16;

 public:
  __device__ void load(const Matmul& m, const uint8_t* strip, unsigned lane) {
    constexpr TileBytes bytes = Codec::kBytes;
    if constexpr (kIsNeeded)
      both_ = reinterpret_cast<const uint16_t*>(strip + bytes.tail_at(m.strip_tiles))[lane / 4];
  }
  __device__ float shrink(int row) const { return kIsNeeded ? scaling(row).scale() : 1; }
  __device__ float grow(int row) const { return kIsNeeded ? scaling(row).inverse() : 1; }

 private:
  __device__ Fp16Scaling scaling(int row) const { return {both_ >> 8 * row & 0xff}; }

  uint32_t both_ = 0;
};

// A warp takes its own tiles. The MMA's rows g and g + 8 are rows 2g and 2g + 1 of each.
template <class Codec, DType T, Tiling Shape>
class ForwardFragments {
  static constexpr int kTiles = Shape.warp_tiles;

 public:
  __device__ ForwardFragments(const Matmul& m, const Work<Shape>& work) : m_(m) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      ranges_[tile].load(m, work.strip(m, work.tile(m, index(tile))), threadIdx.x % kWarpSize);
  }

  // stage(index) gives a StagedTile.
  template <class Stage>
  __device__ void begin(Stage stage, int) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const StagedTile staged = stage(index(tile));
      tiles_[tile].load(staged.body, staged.header, threadIdx.x % kWarpSize);
    }
  }

  // The two fragments of each run of 16 sums, for one half of the step's 64 columns of x.
  template <class Stage>
  __device__ void decode(uint32_t (&a)[kTiles][2][4], Stage, int half) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float shrink[2] = {ranges_[tile].shrink(0), ranges_[tile].shrink(1)};
      tiles_[tile].template values<T>(a[tile], half, m_.parts[0].decoder, shrink);
    }
  }

  __device__ void finish(Accumulators<Shape>& sums) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Shape.tokens / 2; ++i)
        sums[tile][i / 4][i % 4] *= ranges_[tile].grow(i / 2 % 2);
    }
  }

 private:
  __device__ static unsigned index(int tile) { return threadIdx.x / kWarpSize * kTiles + tile; }

  const Matmul& m_;
  Codec tiles_[kTiles];
  RowRanges<Codec, T> ranges_[kTiles];
};

// A warp takes 32 columns of each of a step's four strips, and transposes them in registers. The
// MMA's rows are those columns, in order. x has been multiplied by all that belongs to a whole row
// of the weight: FPx's scale, or what undoes the shrinking.
template <class Codec, DType T, Tiling Shape>
class BackwardFragments {
  static_assert(Shape.warp_tiles == 2 && Shape.column_warps == 1);

 public:
  __device__ BackwardFragments(const Matmul& m, const Work<Shape>& work) : m_(m), work_(work) {
    load_ranges(0);
  }

  template <class Stage>
  __device__ void begin(Stage, int step) {
#pragma unroll
    for (int strip = 0; strip < kStepStrips; ++strip) ranges_[strip] = next_ranges_[strip];
    load_ranges(step + 1);
  }

  template <class Stage>
  __device__ void decode(uint32_t (&a)[2][2][4], Stage stage, int half) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const int strip = 2 * half + k;
      const StagedTile staged = stage(warp() / 2 * kStepStrips + strip);
      const float shrink[2] = {ranges_[strip].shrink(0), ranges_[strip].shrink(1)};
      Codec codec;
      codec.load(staged.body, staged.header, source_lane());
      uint32_t pairs[2][4];
      codec.move_to_front(warp() % 2);  // with a branch instead, ptxas would serialize wgmma
      codec.template values<T>(pairs, 0, m_.parts[0].decoder, shrink);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int tile = i / 2, eight = i % 2;
        const uint32_t even = ptx::transpose(pairs[tile][2 * eight]),
                       odd = ptx::transpose(pairs[tile][2 * eight + 1]);
        a[tile][k][eight] = ptx::permute(even, odd, 0x5410);
        a[tile][k][2 + eight] = ptx::permute(even, odd, 0x7632);
      }
    }
  }

  __device__ static void finish(Accumulators<Shape>&) {}

 private:
  __device__ static unsigned warp() { return threadIdx.x / kWarpSize; }

  // Transposed, lane t gets what rows 2t and 2t + 1 of lanes have: the pairs of rows t and t + 4.
  __device__ static unsigned source_lane() {
    const unsigned g = threadIdx.x % kWarpSize / 4;
    return 4 * (g / 2 + g % 2 * 4) + threadIdx.x % 4;
  }

  __device__ void load_ranges(int step) {
#pragma unroll
    for (int strip = 0; strip < kStepStrips; ++strip) {
      const TileIndex tile{0, kStepStrips * (work_.first_step + step) + strip};
      next_ranges_[strip].load(m_, work_.strip(m_, tile), source_lane());
    }
  }

  const Matmul& m_;
  const Work<Shape>& work_;
  RowRanges<Codec, T> ranges_[kStepStrips], next_ranges_[kStepStrips];
};

template <class Codec, DType T, Tiling Shape>
using Fragments = std::conditional_t<Shape.use == Use::backward, BackwardFragments<Codec, T, Shape>,
                                     ForwardFragments<Codec, T, Shape>>;

// sums += a warp's tiles times x, where the tensor cores take one group's bare codes at a time. The
// scales meet those sums in FP32, which also adds them with more care than the tensor cores would.
template <class Codec, Tiling Shape, class Stage>
__device__ void multiply_exactly(Accumulators<Shape>& sums, Stage stage, const uint8_t* x,
                                 const fpx::Decoder& decoder) {
  constexpr int kTiles = Shape.warp_tiles, kSteps = Codec::kGroup / 16, kGroups = 2 / kSteps;
  Codec tiles[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const StagedTile staged = stage(threadIdx.x / kWarpSize * kTiles + tile);
    tiles[tile].load(staged.body, staged.header, threadIdx.x % kWarpSize);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[kTiles][2][4];
    float scales[kTiles][kGroups][2], offsets[kTiles][kGroups][2];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 8; ++i) a[tile][i / 4][i % 4] = tiles[tile].codes(8 * half + i, decoder);
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const int row = i % 2, group = kGroups * half + i / 2;
        scales[tile][i / 2][row] = tiles[tile].scale(row, group);
        if constexpr (Codec::kHasOffsets)
          offsets[tile][i / 2][row] = tiles[tile].offset(row, group);
      }
    }
#pragma unroll
    for (int tokens = 0; tokens < Shape.tokens / kTileTokens; ++tokens) {
      // No MMA waits for another, so ptxas would start them all, and spill their products.
      if (Shape.tokens > 2 * kTileTokens) ptx::sync_warp();
      uint32_t b[4];
      load_x_fragments(b, x, tokens, half);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float x_sums[4] = {}, products[kTiles][4] = {};
#pragma unroll
        for (int k = group; k < group + kSteps; ++k) {
          if constexpr (Codec::kHasOffsets)
            ggml::add_up_x<DType::f16>(x_sums, b[2 * k], b[2 * k + 1]);
#pragma unroll
          for (int tile = 0; tile < kTiles; ++tile)
            ptx::mma<DType::f16>(products[tile], a[tile][k], b[2 * k], b[2 * k + 1]);
        }
#pragma unroll
        for (int i = 0; i < 4 * kTiles; ++i) {
          const int tile = i / 4, row = i / 2 % 2;
          float& sum = sums[tile][tokens][i % 4];
          sum = fmaf(products[tile][i % 4], scales[tile][group][row], sum);
          if constexpr (Codec::kHasOffsets)
            sum = fmaf(x_sums[i % 4], offsets[tile][group][row], sum);
        }
      }
    }
  }
}

}  // namespace tq::cuda
