// q5_0: d, fifth bits, nibbles
#pragma once

#include "formats/common/blocks32.h"

struct Q5_0 {
  TQ_GGML_LAYOUT(q5_0, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(nibbles_at<2>(block + 6, run, part) | fifth_bits(block + 2, run, part), 16.0f);
  }
};
