// q4_1: d, m, nibbles
#pragma once

#include "formats/common/blocks32.h"

struct Q4_1 {
  TQ_GGML_LAYOUT(q4_1, 16, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), half_at(block + 2));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(nibbles_at<4>(block + 4, run, part), 0.0f);
  }
};
