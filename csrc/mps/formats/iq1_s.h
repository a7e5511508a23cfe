// iq1_s: | scale: FP16 | 32 indices: low bytes |
//        | 8 of (4 times their high 3 bits | group scale: 3 bits | a sign) |
#pragma once

#include "formats/common/codebook.h"

struct IQ1_S {
  TQ_GGML_LAYOUT(iq1_s, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint) {
    return odd_scaling(half_at(block) / 8.0f, uint(block[35 + 2 * unit]) >> 4 & 7u);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint piece = 4 * unit + 2 * run + part;
    const uint word = read_at<ushort>(block + 34 + 2 * unit), high = word >> (3 * (piece % 4)) & 7u;
    return one_bit_levels(tq::kIq1SCodebook[block[2 + piece] | high << 8], word >> 15);
  }
};
