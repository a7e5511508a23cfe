// iq2_s: | scale: FP16 | 32 indices: low bytes | 256 signs | their high 2 bits |
//        | 16 group scales: nibbles |
#pragma once

#include "cpu/formats/common/codebook.h"

namespace tq::TQ_ISA {

struct iq2_s : Described<FormatId::iq2_s>, SlowToUnpack, WholeSigns<34> {
  static constexpr Scheme kScheme{.block = kBlock, .group = 16, .magnitude = 43, .offset = 43};
  static constexpr Fields kFields[] = {{2, 1}, {4, 20}};
  static constexpr ByteTable kLevels = levels_of<kScheme>(kIq2Levels);

  static TQ_INLINE F32 scale(Block b) { return b.half(0) / 8; }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    return odd_scales<4>(b.word(74, quad / 2) >> quad % 2 * 16);
  }
  static TQ_INLINE U32 octet(Block b, unsigned i) {
    const U32 indices =
        bit_field(b.word(2, i / 4), i % 4 * 8, 8) | bit_field(b.word(66, i / 16), i % 16 * 2, 2, 8);
    return with_signs(gather(kIq2SCodebook, indices), signs(b, i), i);
  }
};

}  // namespace tq::TQ_ISA
