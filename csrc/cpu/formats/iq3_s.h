// iq3_s: | scale: FP16 | 64 indices: low bytes | their ninth bits | 256 signs |
//        | 8 group scales: nibbles |
#pragma once

#include "cpu/formats/common/codebook.h"

namespace tq::TQ_ISA {

struct iq3_s : Described<FormatId::iq3_s>, SlowToUnpack, WholeSigns<74> {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 15, .offset = 15};
  static constexpr Fields kFields[] = {{2, 1}, {4, 27}};
  static constexpr ByteTable kLevels = levels_of<kScheme>(kIq3SLevels);

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    return odd_scales<4>(b.word(106) >> quad * 16);
  }
  static TQ_INLINE U32 digits(Block b, unsigned step) {
    return gather(kIq3SCodebook, bit_field(b.word(2, step / 4), step % 4 * 8, 8) |
                                     bit_field(b.word(66, step / 32), step % 32, 1, 8));
  }
  static TQ_INLINE U32 octet(Block b, unsigned i) {
    return with_signs(digits(b, 2 * i) | digits(b, 2 * i + 1) << 4, signs(b, i), i);
  }
};

}  // namespace tq::TQ_ISA
