// q8_0: d, signed bytes
#pragma once

#include "formats/common/blocks32.h"

struct Q8_0 {
  TQ_GGML_LAYOUT(q8_0, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(eight_bytes<2>(block + 2 + 16 * run + 8 * part) ^ 0x80808080u, 128.0f);
  }
};
