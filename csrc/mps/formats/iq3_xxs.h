// iq3_xxs: | scale: FP16 | 64 indices | 8 of (4 times 7 signs | group scale: 4 bits) |
#pragma once

#include "formats/common/codebook.h"

struct IQ3_XXS {
  TQ_GGML_LAYOUT(iq3_xxs, 16, false);
  // 8 * digit + 4, but 62 for the last.
  static TQ_INLINE float4 levels(float4 d) { return max(d * 8.0f + 4.0f, d * 10.0f - 8.0f); }
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint) {
    return odd_scaling(half_at(block) / 4.0f, uint(block[69 + 4 * unit]) >> 4);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint piece = 4 * unit + 2 * run + part;
    const Piece d = digits_of(tq::kIq3XxsCodebook[block[2 + 2 * piece]] |
                              tq::kIq3XxsCodebook[block[3 + 2 * piece]] << 4);
    return with_signs(levels(d.low), levels(d.high), seven_signs(block + 66 + 4 * unit, piece % 4));
  }
};
