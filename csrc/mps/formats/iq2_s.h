// iq2_s: | scale: FP16 | 32 indices: low bytes | 256 signs | their high 2 bits |
//        | 16 group scales: nibbles |
#pragma once

#include "formats/common/codebook.h"

struct IQ2_S {
  TQ_GGML_LAYOUT(iq2_s, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    return odd_scaling(half_at(block) / 8.0f, nibble_at(block + 74, 2 * unit + run));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint piece = 4 * unit + 2 * run + part;
    const uint high = uint(block[66 + unit]) >> (2 * (piece % 4)) & 3u;
    return two_bit_levels(tq::kIq2SCodebook[block[2 + piece] | high << 8], block[34 + piece]);
  }
};
