// q3_k: | 256 third bits | 256 low 2 bits | 16 group scales: low 4 bits, then high 2 bits |
//       | scale: FP16 |
#pragma once

#include "cpu/kernels/formats/q2_k.h"

namespace tq::TQ_ISA {

struct q3_k {
  static constexpr FormatId kId = FormatId::q3_k;
  static constexpr Scheme kScheme{.block = 256, .group = 16, .magnitude = 4, .offset = 4};
  static constexpr Fields kFields[] = {{4, 27}, {2, 1}};

  static TQ_INLINE F32 scale(Block b) { return b.half(108); }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    const U32 low = byte_field(b.word(96, quad % 2), quad / 2 * 4, 4);
    return subtract_bytes(low | byte_field(b.word(104), 2 * quad, 2, 4), 32);
  }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return two_bit_fields(b, 32, step) | byte_field(b.word(0, step % 8), step / 8, 1, 2);
  }
};

}  // namespace tq::TQ_ISA
