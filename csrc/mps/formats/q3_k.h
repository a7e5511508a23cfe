// q3_k: high bits, low bits, the scales' low nibbles and high bits, d
#pragma once

#include "formats/common/blocks256.h"

struct Q3_K {
  TQ_GGML_LAYOUT(q3_k, 32, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    const uint index = 2 * group_of(unit, run) + unit % 2;
    const uint low = uint(block[96 + index % 8]) >> (index / 8 * 4) & 15u;
    const uint high = uint(block[104 + index % 4]) >> (index / 4 * 2) & 3u;
    return float2(half_at(block + 108) * (float(low | high << 4) - 32.0f), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint2 high = one_bit<2>(block, unit, run, part);
    return centred(two_bits<2>(block + 32, unit, run, part) | (high << 2u), 4.0f);
  }
};
