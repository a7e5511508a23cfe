// mxfp4: exponent, nibbles of fp4_e2m1. The codes are doubled, which keeps 2^(exponent - 128)
// finite.
#pragma once

#include "formats/common/blocks32.h"
#include "formats/common/e2m1.h"

struct MXFP4 {
  TQ_GGML_LAYOUT(mxfp4, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    const uint exponent = block[0];
    return float2(as_type<float>(exponent < 2 ? 0x200000u << exponent : (exponent - 1u) << 23),
                  0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return doubled_e2m1(nibbles_at<1>(block + 1, run, part));
  }
};
