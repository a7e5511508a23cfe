// iq2_xs: | scale: FP16 | 32 of (index: 9 bits | 7 signs) | 16 group scales: nibbles |
#pragma once

#include "formats/common/codebook.h"

struct IQ2_XS {
  TQ_GGML_LAYOUT(iq2_xs, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    return odd_scaling(half_at(block) / 8.0f, nibble_at(block + 66, 2 * unit + run));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint piece = 4 * unit + 2 * run + part;
    const uint both = read_at<ushort>(block + 2 + 2 * piece);
    return two_bit_levels(tq::kIq2XsCodebook[both & 511u], with_parity(both >> 9));
  }
};
