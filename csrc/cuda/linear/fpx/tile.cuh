// The inside of a packed tile, which is in the order of the MMA's A fragment, so that a lane reads
// its own 32 codes with wide loads and nothing crosses between lanes.
//
// Lane 4g + t holds eight words of four codes, each code at the top of a byte:
//
//   word j:   byte 3          byte 2      byte 1          byte 0
//   row       2g + 1          2g + 1      2g              2g
//   column    8j + 2t + 1     8j + 2t     8j + 2t + 1     8j + 2t
//
// Rows 2g and 2g + 1 play the MMA's rows g and g + 8, so that a lane's sums are neighbours in y.
// Only the first `Bits` words are stored. The others are cut into pieces that fill the spare low
// bits of the same byte of those. With 6 bits, words 6 and 7 being FEDCBA and fedcba:
//
//   word 0     word 1     word 2     word 3     word 4     word 5
//   ......BA   ......DC   ......FE   ......ba   ......dc   ......fe
//
// A tile stores planes of 4, 2 and 1 words a lane, those that sum to `Bits`, widest first.
#pragma once

#include <cuda_runtime.h>

#include "cuda/chunks.cuh"
#include "cuda/device.h"
#include "cuda/linear/weight.h"

namespace tq::cuda::fpx {

inline constexpr int kLaneWords = 8;
inline constexpr uint32_t kEachByte = 0x01010101;

__device__ inline int code_row(int lane, int byte) { return lane / 4 * 2 + byte / 2; }
__device__ inline int code_column(int lane, int word, int byte) {
  return 8 * word + lane % 4 * 2 + byte % 2;
}

// One lane's share of a tile. Bits below a code in its byte are arbitrary.
template <int Bits>
struct LaneCodes {
  static constexpr int kSpare = 8 - Bits;
  uint32_t words[kLaneWords];

  template <class Reader = Read>
  __device__ void load(const uint8_t* tile, unsigned lane) {
    if constexpr (Bits & 4) {
      const uint4 four = Reader::template at<uint4>(tile + 16 * lane);
      words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    }
    if constexpr (Bits & 2) {
      const uint2 two = Reader::template at<uint2>(tile + plane_offset(Bits & 4) + 8 * lane);
      words[Bits & 4] = two.x, words[(Bits & 4) + 1] = two.y;
    }
    if constexpr (Bits & 1) {
      words[Bits - 1] = Reader::template at<uint32_t>(tile + plane_offset(Bits - 1) + 4 * lane);
    }
    // Pieces come lowest first, and each overwrites all from its place up, so needs one mask.
    for_each_piece([&](int cut, int host, int place, int shift, int) {
      const uint32_t moved = words[host] << shift, upper = (0xff << place & 0xff) * kEachByte;
      words[cut] = place == kSpare ? moved : (moved & upper) | (words[cut] & ~upper);
    });
  }

  // The bits below each code must be zero.
  __device__ void store(uint8_t* tile, int lane) {
    for_each_piece([&](int cut, int host, int place, int shift, int length) {
      words[host] |= (words[cut] & (((1 << length) - 1) << place) * kEachByte) >> shift;
    });
#pragma unroll
    for (int word = 0; word < Bits; ++word) {
      const int width = word < (Bits & 4) ? 4 : word < (Bits & 6) ? 2 : 1, within = word % width;
      reinterpret_cast<uint32_t*>(tile + plane_offset(word - within))[lane * width + within] =
          words[word];
    }
  }

 private:
  __device__ static int plane_offset(int words_before) { return words_before * 4 * kWarpSize; }

  // f(cut, host, place, shift, length): `length` bits from bit `place` of each byte of word `cut`
  // are stored `shift` bits lower in word `host`.
  template <class F>
  __device__ static void for_each_piece(F f) {
#pragma unroll
    for (int cut = 0; cut < kSpare; ++cut) {
#pragma unroll
      for (int host = 0; host < Bits; ++host) {
        // Both lie along one stream of Bits * kSpare bits.
        const int begin = max(cut * Bits, host * kSpare);
        const int end = min((cut + 1) * Bits, (host + 1) * kSpare);
        const int place = kSpare + begin - cut * Bits;
        if (begin < end) f(Bits + cut, host, place, place - (begin - host * kSpare), end - begin);
      }
    }
  }
};

}  // namespace tq::cuda::fpx
