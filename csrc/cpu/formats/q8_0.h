// q8_0: | scale: FP16 | 32 signed bytes |
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

struct q8_0 {
  static constexpr FormatId kId = FormatId::q8_0;
  static constexpr Scheme kScheme = kSignedBytes;
  static constexpr Fields kFields[] = {{2, 1}, {4, 8}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.word(2, step); }
};

}  // namespace tq::TQ_ISA
