// q5_1: | scale: FP16 | minimum: FP16 | 32 fifth bits | 32 nibbles |
#pragma once

#include "cpu/formats/q5_0.h"

namespace tq::TQ_ISA {

struct q5_1 : FiveBitCodes<4> {
  static constexpr FormatId kId = FormatId::q5_1;
  static constexpr Scheme kScheme{.magnitude = 31, .has_minimum = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 5}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE F32 minimum(Block b) { return b.half(2); }
};

}  // namespace tq::TQ_ISA
