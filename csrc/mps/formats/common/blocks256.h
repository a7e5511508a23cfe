// What formats with 256 weights a block share.
#pragma once

#include "formats/common/format.h"

// With runs 32 apart: which 32 weights of the block hold a run, and where in them a piece begins.
TQ_INLINE uint group_of(uint unit, uint run) { return (unit & 6u) + run; }
TQ_INLINE uint place_in_group(uint unit, uint part) { return 16 * (unit & 1u) + 8 * part; }

// Each 32 bytes hold two bits of four groups.
template <uint kAlignment>
TQ_INLINE uint2 two_bits(const device uchar* bytes, uint unit, uint run, uint part) {
  const device uchar* piece = bytes + 32 * (unit / 4) + place_in_group(unit, part);
  return byte_fields<2>(eight_bytes<kAlignment>(piece), (unit & 2u) + run);
}

// 32 bytes hold one bit of all eight groups.
template <uint kAlignment>
TQ_INLINE uint2 one_bit(const device uchar* bytes, uint unit, uint run, uint part) {
  return byte_fields<1>(eight_bytes<kAlignment>(bytes + place_in_group(unit, part)),
                        group_of(unit, run));
}

// For d, dmin and twelve bytes of 6-bit scales and minimums. Those of a unit's two runs are
// adjacent, so they are assembled together.
TQ_INLINE float2 six_bit_scaling(const device uchar* block, uint unit, uint run) {
  const device uchar* pair = block + 4 + (unit & 2u);
  const uint2 first = uint2(uint(read_at<ushort>(pair)), uint(read_at<ushort>(pair + 4)));
  const uint nibbles = read_at<ushort>(pair + 8);
  const uint2 last = (uint2(nibbles, nibbles >> 4) & 0x0f0fu) | ((first >> 2u) & 0x3030u);
  const float2 sixes = float2(((unit < 4 ? first : last) >> (8 * run)) & 63u);
  return float2(half_at(block), -half_at(block + 2)) * sixes;
}
