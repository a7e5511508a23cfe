// q6_k: | 256 nibbles | 256 high 2 bits | 16 group scales: signed bytes | scale: FP16 |
#pragma once

#include "cpu/kernels/formats/q2_k.h"

namespace tq::TQ_ISA {

struct q6_k {
  static constexpr FormatId kId = FormatId::q6_k;
  static constexpr Scheme kScheme{.block = 256, .group = 16, .magnitude = 32, .offset = 32};
  static constexpr Fields kFields[] = {{4, 52}, {2, 1}};

  static TQ_INLINE F32 scale(Block b) { return b.half(208); }
  static TQ_INLINE U32 group_scales(Block b, int quad) { return b.word(192, quad); }
  // Each 64 bytes of nibbles hold 128 weights, the low nibbles first.
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    const U32 low = byte_field(b.word(0, step / 32 * 16 + step % 16), step / 16 % 2 * 4, 4);
    return low | two_bit_fields(b, 128, step, 4);
  }
};

}  // namespace tq::TQ_ISA
