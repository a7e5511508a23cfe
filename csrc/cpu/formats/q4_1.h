// q4_1: | scale: FP16 | minimum: FP16 | 32 nibbles |
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

struct q4_1 {
  static constexpr FormatId kId = FormatId::q4_1;
  static constexpr Scheme kScheme{.magnitude = 15, .has_minimum = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 4}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE F32 minimum(Block b) { return b.half(2); }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.nibbles(4, step); }
};

}  // namespace tq::TQ_ISA
