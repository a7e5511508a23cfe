// iq4_nl: | scale: FP16 | 32 nibbles, which index a table |
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

inline constexpr int8_t kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};

struct iq4_nl {
  static constexpr FormatId kId = FormatId::iq4_nl;
  static constexpr Scheme kScheme = kSignedBytes;
  static constexpr Fields kFields[] = {{2, 1}, {4, 4}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return look_up(kIq4Values, b.nibbles(2, step));
  }
};

}  // namespace tq::TQ_ISA
