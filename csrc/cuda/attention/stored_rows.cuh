// Sixteen stored keys or values as the first operand of an MMA, for decode_kernel.cuh.
//
// Keys are its rows, and the second operand's eight columns are queries. So lane 4g + t gets the
// logits of keys g and g + 8 for queries 2t and 2t + 1. Values are transposed, so it gets two
// columns of those queries' sums from each tile. Blocks give their bare codes, which are exact, and
// their scales meet the logits and the weights in FP32.
#pragma once

#include "cuda/attention/formats.h"
#include "cuda/elements.cuh"
#include "cuda/formats/common/bytes.cuh"

namespace tq::cuda::attention {

inline constexpr int kStepKeys = 16;

// weights[i] is for key g + i / 2 * 8 and query 2t + i % 2. Gives the second operand.
template <DType T>
__device__ uint2 transposed(const float (&weights)[4], float first_scale, float second_scale) {
  return {ptx::transpose(ptx::round_pair<T>(weights[0] * first_scale, weights[1] * first_scale)),
          ptx::transpose(ptx::round_pair<T>(weights[2] * second_scale, weights[3] * second_scale))};
}

// Padded rows of the query's type.
template <DType T, int Dim>
struct FloatRows {
  static constexpr int kRowBytes = 2 * Dim + kChunkBytes;
  const uint8_t* rows;

  __device__ static int column(int tile, int g, int half) { return 16 * tile + 8 * half + g; }

  __device__ void multiply(float (&logits)[4], const uint32_t (&queries)[Dim / 16][2]) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    float chains[2][4] = {};
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step) {
      uint32_t a[4];
      ptx::load_matrices(a, rows + lane % 16 * kRowBytes + (2 * step + lane / 16) * kChunkBytes);
      ptx::mma<T>(chains[step % 2], a, queries[step][0], queries[step][1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = chains[0][i] + chains[1][i];
  }

  // `visible` has a bit for each key. The others may hold anything.
  __device__ void add_to(float (&sums)[Dim / 16][4], const float (&weights)[4],
                         uint32_t visible) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    const auto kept = [&](int key) {
      return (visible >> key & 1) * 0xffff + (visible >> key & 2) * 0x7fff8000;
    };
    const uint32_t masks[2] = {kept(lane % 4 * 2), kept(lane % 4 * 2 + 8)};
    const uint2 b = transposed<T>(weights, 1, 1);
    const uint8_t* mine =
        rows + (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * kChunkBytes;
#pragma unroll
    for (int tile = 0; tile < Dim / 16; ++tile) {
      uint32_t a[4];
      ptx::load_transposed_matrices(a, mine + 2 * tile * kChunkBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] &= masks[i / 2];
      ptx::mma<T>(sums[tile], a, b.x, b.y);
    }
  }
};

// Rows of q8_0 or q4_0 as they are stored, from a multiple of four bytes on. A lane takes four
// neighbouring columns at a time, so of every 16, queries must give 4t and 4t + 2, then the others.
template <DType T, int Dim, int Bits>
struct BlockRows {
  static constexpr int kBlocks = Dim / kKvBlock, kBlockBytes = 2 + kKvBlock * Bits / 8;
  static constexpr int kRowBytes = kBlocks * kBlockBytes;
  static_assert(kBlocks % 2 == 0, "so that all rows are aligned");
  const uint8_t* rows;

  __device__ static int column(int tile, int g, int half) {
    return tile / 2 * kKvBlock + 4 * g + tile % 2 * 2 + half;
  }

  __device__ float scale(int key, int block) const {
    return ptx::f16_to_float(
        *reinterpret_cast<const uint16_t*>(rows + key * kRowBytes + block * kBlockBytes));
  }

  __device__ void multiply(float (&logits)[4], const uint32_t (&queries)[Dim / 16][2]) const {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float products[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = Bits == 8 ? 4 * half + t : t, shift = Bits == 8 ? 0 : 4 * half;
        const uint32_t upper = codes(g, block, index) >> shift,
                       lower = codes(g + 8, block, index) >> shift;
        const uint32_t a[4] = {pair(upper), pair(lower), pair(upper >> 8), pair(lower >> 8)};
        ptx::mma<T>(products, a, queries[2 * block + half][0], queries[2 * block + half][1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        logits[i] = fmaf(products[i], scale(g + i / 2 * 8, block), logits[i]);
    }
  }

  // scales: (2, kBlocks), of keys g and g + 8, with zeros for a hidden one.
  __device__ void add_to(float (&sums)[Dim / 16][4], const float (&weights)[4],
                         const float (&scales)[2][kBlocks]) const {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
    const int index = Bits == 8 ? g : g % 4, shift = Bits == 8 ? 0 : g / 4 * 4;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const uint2 b = transposed<T>(weights, scales[0][block], scales[1][block]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t a[4];
#pragma unroll
        for (int eight = 0; eight < 2; ++eight) {
          const uint32_t both = two_of_two_keys(8 * eight + 2 * t, block, index, half) >> shift;
          a[2 * eight] = pair(both), a[2 * eight + 1] = pair(both >> 8);
        }
        ptx::mma<T>(sums[2 * block + half], a, b.x, b.y);
      }
    }
  }

 private:
  // The aligned word with bytes `2 * half` and `2 * half + 1` of word `index` of a block's codes.
  // Those of an even block begin in the middle of one.
  __device__ uint32_t word(int key, int block, int index, int half) const {
    const int byte = (block * kBlockBytes + 2 + 2 * half) / 4 * 4;
    return *reinterpret_cast<const uint32_t*>(rows + key * kRowBytes + byte + 4 * index);
  }

  __device__ uint32_t codes(int key, int block, int index) const {
    const uint32_t first = word(key, block, index, 0);
    return block % 2 ? first : ptx::permute(first, word(key, block, index, 1), 0x5432);
  }

  // Two bytes of this key, then the same of the next.
  __device__ uint32_t two_of_two_keys(int key, int block, int index, int half) const {
    return ptx::permute(word(key, block, index, half), word(key + 1, block, index, half),
                        block % 2 == half ? 0x7632 : 0x5410);
  }

  // The codes at the bottom of bytes 0 and 2.
  __device__ static uint32_t pair(uint32_t bytes) {
    if constexpr (Bits == 8) return ggml::signed_pair<T>(bytes);
    constexpr uint32_t kPowers = ggml::kPowers<T>;
    return ptx::subtract_pair<T>(ptx::mask_xor(bytes, 15 * ggml::kBoth, kPowers),
                                 kPowers + 8 * ggml::kBoth);
  }
};

// Calls f with the rows of that format.
template <DType T, int Dim, class F>
__device__ void with_rows(const RowFormat& format, const uint8_t* rows, F f) {
  if (!format.is_quantized) return f(FloatRows<T, Dim>{rows});
  if (format.code_bits == 8) return f(BlockRows<T, Dim, 8>{rows});
  f(BlockRows<T, Dim, 4>{rows});
}

}  // namespace tq::cuda::attention
