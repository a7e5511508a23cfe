// iq2_xxs: | scale: FP16 | 8 of (4 indices | 4 times 7 signs | group scale: 4 bits) |
#pragma once

#include "formats/common/codebook.h"

struct IQ2_XXS {
  TQ_GGML_LAYOUT(iq2_xxs, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint) {
    return odd_scaling(half_at(block) / 8.0f, uint(block[9 + 8 * unit]) >> 4);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const device uchar* group = block + 2 + 8 * unit;
    const uint piece = 2 * run + part;
    return two_bit_levels(tq::kIq2XxsCodebook[group[piece]], seven_signs(group + 4, piece));
  }
};
