// FPx, in its canonical bit stream. A block is 32 codes; the kernels apply the scale of the row.
//
// The second 16 codes of a block begin on a 16-bit boundary, as the first do. So a word made of
// the same 16 bits of each run holds a code of both at the same place, and one shift and mask put
// the two where FP16 wants them.
#pragma once

#include "formats/common/format.h"

template <uint kExponentBits, uint kMantissaBits>
struct Fpx {
  static constant constexpr uint kBits = 1 + kExponentBits + kMantissaBits;
  TQ_BLOCK_LAYOUT(32, 4 * kBits, 16, false);

  // 2^(15 - bias), which minifloat_pair leaves out.
  static TQ_INLINE float2 scaling(const device uchar*, uint, uint) {
    return float2(float(1u << (16u - (1u << (kExponentBits - 1)))), 0.0f);
  }

  static TQ_INLINE ushort sixteen_bits(const device uchar* block, uint index) {
    const ushort2 both = as_type<ushort2>(read_at<uint>(block + 4 * (index / 2)));
    return index % 2 == 0 ? both.x : both.y;
  }

  // `count` bits from bit `from` of each run, moved to bit `to` of each half of a word.
  static TQ_INLINE uint moved(const device uchar* block, uint from, uint count, uint to) {
    const uint index = from / 16, place = from % 16;
    const uint word =
        as_type<uint>(ushort2(sixteen_bits(block, index), sixteen_bits(block, index + kBits)));
    const uint shifted = to > place ? word << (to - place) : word >> (place - to);
    return shifted & (((1u << count) - 1u) << to) * 0x10001u;
  }

  static TQ_INLINE float code(const device uchar* block, uint run, uint index) {
    constexpr uint kTo = 10 - kMantissaBits;
    const uint from = index * kBits, room = 16 - from % 16,
               first = room < kBits ? room : uint(kBits);
    uint placed = moved(block, from, first, kTo);
    if (first < kBits) placed |= moved(block, from + first, kBits - first, kTo + first);
    const half2 pair = as_type<half2>(minifloat_pair<kExponentBits>(placed));
    return float(run == 0 ? pair.x : pair.y);
  }

  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    Piece piece;
    TQ_UNROLL for (uint i = 0; i < 4; ++i) {
      piece.low[i] = code(block, run, 8 * part + i);
      piece.high[i] = code(block, run, 8 * part + 4 + i);
    }
    return piece;
  }
};
