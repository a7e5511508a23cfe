// iq4_nl: d, nibbles
#pragma once

#include "formats/common/blocks32.h"
#include "formats/common/iq4.h"

struct IQ4_NL {
  TQ_GGML_LAYOUT(iq4_nl, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return iq4_codes(nibbles_at<2>(block + 2, run, part));
  }
};
