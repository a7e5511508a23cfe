// q4_0: | scale: FP16 | 32 nibbles |
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

struct q4_0 {
  static constexpr FormatId kId = FormatId::q4_0;
  static constexpr Scheme kScheme{.magnitude = 8, .offset = 8};
  static constexpr Fields kFields[] = {{2, 1}, {4, 4}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.nibbles(2, step); }
};

}  // namespace tq::TQ_ISA
