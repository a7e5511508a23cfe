// tq1_0: | 32 bytes of five codes | 16 more | 4 bytes of four codes | scale: FP16 |
//
// Each run of bytes gives its first codes, then its second, and so on.
#pragma once

#include "cpu/formats/tq2_0.h"

namespace tq::TQ_ISA {

struct tq1_0 : Described<FormatId::tq1_0>, Ternary, SlowToUnpack {
  static constexpr Scheme kScheme = tq2_0::kScheme;
  static constexpr Fields kFields[] = {{4, 13}, {2, 1}};

  static TQ_INLINE F32 scale(Block b) { return b.half(52); }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    if (step < 40) return trits(b.word(0, step % 8), step / 8);
    if (step < 60) return trits(b.word(32, step % 4), step / 4 - 10);
    return trits(b.word(48), step - 60);
  }

  // Digit `place` of each byte / 256 in base 3: the third that byte * 3^place, wrapped, lies in.
  static TQ_INLINE U32 trits(U32 bytes, unsigned place) {
    const uint16_t power = 0x511b090301 >> 8 * place & 0xff;
    const U16 pairs = U16(bytes ^ 0x80808080u);  // as int8 they keep their order; 128 * 3^n is 128
    const I8 moved = I8(place ? (pairs * power & 0xff) | (pairs & 0xff00) * power : pairs);
    return U32(I8{} - (moved > 85 - 128) - (moved > 170 - 128));
  }
};

}  // namespace tq::TQ_ISA
