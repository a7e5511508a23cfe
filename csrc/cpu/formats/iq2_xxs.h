// iq2_xxs: | scale: FP16 | 8 of (4 indices | 4 times 7 signs | group scale: 4 bits) |
#pragma once

#include "cpu/formats/common/codebook.h"

namespace tq::TQ_ISA {

struct iq2_xxs : Described<FormatId::iq2_xxs>, SlowToUnpack, SignsAndScales<6, 2> {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 43, .offset = 43};
  static constexpr Fields kFields[] = {{2, 1}, {4, 16}};
  static constexpr ByteTable kLevels = levels_of<kScheme>(kIq2Levels);

  static TQ_INLINE F32 scale(Block b) { return b.half(0) / 8; }
  static TQ_INLINE U32 octet(Block b, unsigned i) {
    return with_signs(gather(kIq2XxsCodebook, b.field(2 + i / 4 * 8, 4), i % 4), signs(b, i), i);
  }
};

}  // namespace tq::TQ_ISA
