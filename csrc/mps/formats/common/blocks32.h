// What formats with 32 weights a block share. Byte i of the nibbles holds weights i and i + 16.
#pragma once

#include "formats/common/format.h"

template <uint kAlignment>
TQ_INLINE uint2 nibbles_at(const device uchar* nibbles, uint run, uint part) {
  return byte_fields<4>(eight_bytes<kAlignment>(nibbles + 8 * part), run);
}

// Bit i of `bits` belongs to weight i. The product moves four bits to bit 4 of a byte each.
TQ_INLINE uint2 fifth_bits(const device uchar* bits, uint run, uint part) {
  const uint eight = uint(read_at<ushort>(bits + 2 * run)) >> (8 * part);
  return (uint2(eight & 15u, eight >> 4 & 15u) * 0x02040810u) & 0x10101010u;
}
