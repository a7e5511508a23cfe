// tq2_0: | 256 2-bit codes, as in q2_k | scale: FP16 |
#pragma once

#include "formats/common/blocks256.h"

struct TQ2_0 {
  TQ_GGML_LAYOUT(tq2_0, 32, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block + 64), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return centred(two_bits<2>(block, unit, run, part), 1.0f);
  }
};
