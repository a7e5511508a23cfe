// q2_k: 16 nibbles of scale and of minimum, codes, d, dmin
#pragma once

#include "formats/common/blocks256.h"

struct Q2_K {
  TQ_GGML_LAYOUT(q2_k, 32, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    const uint both = block[2 * group_of(unit, run) + unit % 2];
    return float2(half_at(block + 80) * float(both & 15u), -half_at(block + 82) * float(both >> 4));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return centred(two_bits<4>(block + 16, unit, run, part), 0.0f);
  }
};
