// iq1_s: | scale: FP16 | 32 indices: low bytes |
//        | 8 of (4 times their high 3 bits | group scale: 3 bits | a sign) |
#pragma once

#include "cpu/formats/common/codebook.h"

namespace tq::TQ_ISA {

struct iq1_s : Described<FormatId::iq1_s>, SlowToUnpack {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 9, .offset = 9};
  static constexpr Fields kFields[] = {{2, 1}, {4, 12}};
  static constexpr ByteTable kLevels = levels_of<kScheme>(kIq1Levels);

  static TQ_INLINE F32 scale(Block b) { return b.half(0) / 8; }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    const U32 first = b.word(34, 2 * quad) >> 12, second = b.word(38, 2 * quad) >> 12;
    const auto two = [](U32 v) TQ_INLINE_LAMBDA { return (v & 7) | (v >> 8 & 0x700); };
    return (two(first) | two(second) << 16) << 1 | in_each_byte(1);
  }
  static TQ_INLINE U32 octet(Block b, unsigned i) {
    const U32 word = b.word(34, i / 8);
    const int first = i / 4 % 2 * 16;
    const U32 indices =
        bit_field(b.word(2, i / 4), i % 4 * 8, 8) | bit_field(word, first + i % 4 * 3, 3, 8);
    return with_one_sign(gather(kIq1SCodebook, indices), word, first + 15);
  }
};

}  // namespace tq::TQ_ISA
