// q5_k: d, dmin, scales and minimums, high bits, nibbles
#pragma once

#include "formats/common/blocks256.h"

struct Q5_K {
  TQ_GGML_LAYOUT(q5_k, 32, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    return six_bit_scaling(block, unit, run);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint2 low = byte_fields<4>(eight_bytes<4>(block + 48 + 16 * unit + 8 * part), run);
    return centred(low | (one_bit<4>(block + 16, unit, run, part) << 4u), 0.0f);
  }
};
