// iq3_s: | scale: FP16 | 64 indices: low bytes | their ninth bits | 256 signs |
//        | 8 group scales: nibbles |
#pragma once

#include "formats/common/codebook.h"

struct IQ3_S {
  TQ_GGML_LAYOUT(iq3_s, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint) {
    return odd_scaling(half_at(block), nibble_at(block + 106, unit));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint piece = 4 * unit + 2 * run + part;
    const uint ninth = uint(block[66 + unit]) >> (2 * (piece % 4));
    const uint first = block[2 + 2 * piece] | (ninth & 1u) << 8,
               second = block[3 + 2 * piece] | (ninth & 2u) << 7;
    const Piece d = digits_of(tq::kIq3SCodebook[first] | tq::kIq3SCodebook[second] << 4);
    return with_signs(d.low * 2.0f + 1.0f, d.high * 2.0f + 1.0f, block[74 + piece]);
  }
};
