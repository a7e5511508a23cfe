// q4_k: d, dmin, scales and minimums, nibbles
#pragma once

#include "formats/common/blocks256.h"

struct Q4_K {
  TQ_GGML_LAYOUT(q4_k, 32, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    return six_bit_scaling(block, unit, run);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return centred(byte_fields<4>(eight_bytes<4>(block + 16 + 16 * unit + 8 * part), run), 0.0f);
  }
};
