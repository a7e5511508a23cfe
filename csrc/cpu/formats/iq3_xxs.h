// iq3_xxs: | scale: FP16 | 64 indices | 8 of (4 times 7 signs | group scale: 4 bits) |
#pragma once

#include "cpu/formats/common/codebook.h"

namespace tq::TQ_ISA {

struct iq3_xxs : Described<FormatId::iq3_xxs>, SlowToUnpack, SignsAndScales<66, 1> {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 62, .offset = 62};
  static constexpr Fields kFields[] = {{2, 1}, {4, 24}};
  static constexpr ByteTable kLevels = levels_of<kScheme>(kIq3XxsLevels);

  static TQ_INLINE F32 scale(Block b) { return b.half(0) / 4; }
  static TQ_INLINE U32 digits(Block b, unsigned step) {
    return gather(kIq3XxsCodebook, b.field(2 + step / 4 * 4, 4), step % 4);
  }
  static TQ_INLINE U32 octet(Block b, unsigned i) {
    return with_signs(digits(b, 2 * i) | digits(b, 2 * i + 1) << 4, signs(b, i), i);
  }
};

}  // namespace tq::TQ_ISA
