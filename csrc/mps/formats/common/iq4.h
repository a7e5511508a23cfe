// What 4-bit codes stand for under kIq4Levels.
#pragma once

#include "formats/common/format.h"

// The 16 levels of IQ4 lie within 0.44 of a quartic in code - 8. FP16 has no fraction around
// 1536, so passing through it rounds to the level, and no table is read.
TQ_INLINE float4 iq4_levels(float4 x) {
  float4 sum = fma(x, float4(0.0015860428f), float4(0.08183981f));
  sum = fma(x, sum, float4(-0.016812054f));
  sum = fma(x, sum, float4(11.43981f));
  sum = fma(x, sum, float4(1536.0f + 1.4329897f));
  return float4(half4(sum)) - 1536.0f;
}

TQ_INLINE Piece iq4_codes(uint2 nibbles) {
  const Piece x = centred(nibbles, 8.0f);
  return {iq4_levels(x.low), iq4_levels(x.high)};
}
