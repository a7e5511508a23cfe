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
    const I8 moved = times_power(bytes, place);
    return U32(I8{} - (moved > 85 - 128) - (moved > 170 - 128));
  }
  // byte * (1 + 2^n * m) is byte + 2^n * m * (its low 8 - n bits).
  static TQ_INLINE I8 times_power(U32 bytes, unsigned place) {
    static constexpr ByteTable kTimes80 = table_of([](int nibble) { return 80 * nibble; });
    const auto times_3 = [](U8 v) TQ_INLINE_LAMBDA { return U8(pinned(I32(v + v))) + v; };
    const U8 own = U8(bytes), times_9 = own + U8(byte_field(bytes, 0, 5, 3));
    const U8 times_81 = own + U8(look_up(kTimes80.bytes, byte_field(bytes, 0, 4)));
    if (place < 2) return I8(place == 0 ? own : times_3(own));
    return I8(place == 2 ? times_9 : place == 3 ? times_3(times_9) : times_81);
  }

  // Less 128, bytes keep their order as int8; and 128 * 3^n is 128.
  static void to_packed(Block b) {
    for (int i = 0; i < 13; ++i) b.set_word(0, i, b.word(0, i) ^ in_each_byte(128));
  }
  static void to_canonical(Block b) { to_packed(b); }
};

}  // namespace tq::TQ_ISA
