// iq1_m: | 32 indices: low bytes | 32 of (their high 3 bits | a sign) |
//        | 4 of (4 group scales: 3 bits each | a nibble of the FP16 scale) |
#pragma once

#include "cpu/formats/common/codebook.h"

namespace tq::TQ_ISA {

struct iq1_m : Described<FormatId::iq1_m>, SlowToUnpack {
  static constexpr Scheme kScheme{.block = kBlock, .group = 16, .magnitude = 9, .offset = 9};
  static constexpr Fields kFields[] = {{4, 14}};
  static constexpr ByteTable kLevels = levels_of<kScheme>(kIq1Levels);

  static TQ_INLINE F32 scale(Block b) {
    const auto byte = [](U32 v) TQ_INLINE_LAMBDA { return (v >> 12 & 15) | (v >> 24 & 0xf0); };
    return from_halves(low_shorts(byte(b.word(48)) | byte(b.word(52)) << 8)) / 8;
  }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    return odd_scales<3>(b.word(48, quad / 2) >> quad % 2 * 16);
  }
  static TQ_INLINE U32 octet(Block b, unsigned i) {
    const U32 word = b.word(32, i / 8);
    const U32 indices =
        bit_field(b.word(0, i / 4), i % 4 * 8, 8) | bit_field(word, i % 8 * 4, 3, 8);
    return with_one_sign(gather(kIq1SCodebook, indices), word, i % 8 * 4 + 3);
  }
};

}  // namespace tq::TQ_ISA
