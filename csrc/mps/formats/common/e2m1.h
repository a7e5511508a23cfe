// What 4-bit codes stand for under kTwiceE2m1.
#pragma once

#include "formats/common/format.h"

TQ_INLINE float4 doubled_e2m1(uint nibbles) {
  return 32768.0f * interleaved_halves(minifloat_pair<2>(nibbles << 9 & 0x1e001e00u),
                                       minifloat_pair<2>(nibbles << 1 & 0x1e001e00u));
}

TQ_INLINE Piece doubled_e2m1(uint2 nibbles) {
  return {doubled_e2m1(nibbles.x), doubled_e2m1(nibbles.y)};
}
