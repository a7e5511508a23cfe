// tq1_0: | 32 bytes of five codes | 16 more | 4 bytes of four codes | scale: FP16 |
#pragma once

#include "formats/common/format.h"

struct TQ1_0 {
  TQ_GGML_LAYOUT(tq1_0, 16, false);
  // Of each byte / 256 in base 3, the digit at a place for each word, less 1.
  static TQ_INLINE Piece trits(uint2 bytes, uint first, uint second) {
    const uint2 powers = uint2(power(first), power(second));
    const uint2 even = ((bytes & 0x00ff00ffu) * powers & 0x00ff00ffu) * 3u;
    const uint2 odd = ((bytes >> 8u & 0x00ff00ffu) * powers & 0x00ff00ffu) * 3u;
    return centred((even >> 8u & 0x00030003u) | (odd & 0x03000300u), 1.0f);
  }
  static TQ_INLINE uint power(uint place) {
    return place == 4 ? 81u : 0x1b090301u >> (8 * place) & 255u;
  }
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block + 52), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    if (unit < 5) return trits(eight_bytes<2>(block + 16 * run + 8 * part), unit, unit);
    const uint place = 2 * (unit - 5) + run;
    if (place < 5) return trits(eight_bytes<2>(block + 32 + 8 * part), place, place);
    const uint last = eight_bytes<2>(block + 44).y;
    return trits(uint2(last), 2 * part, 2 * part + 1);
  }
};
