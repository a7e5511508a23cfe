// q5_k: | 16 bytes of scales, as in q4_k | 256 fifth bits | 256 nibbles |
#pragma once

#include "cpu/kernels/formats/q4_k.h"

namespace tq::TQ_ISA {

struct q5_k : SixBitScales {
  static constexpr FormatId kId = FormatId::q5_k;
  static constexpr Scheme kScheme{.block = 256, .magnitude = 31, .has_minimum = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 43}};

  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return wide_nibbles(b, 48, step) | byte_field(b.word(16, step % 8), step / 8, 1, 4);
  }
};

}  // namespace tq::TQ_ISA
