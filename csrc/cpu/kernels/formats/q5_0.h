// q5_0: | scale: FP16 | 32 fifth bits | 32 nibbles |
#pragma once

#include "cpu/kernels/block.h"

namespace tq::TQ_ISA {

// The codes of a block whose fifth bits are at kAt, with the nibbles after them. Canonically,
// weight k has bit k. Packed, it has bit k / 4 of byte k % 4, so that a step is one shift away.
template <int kAt>
struct FiveBitCodes {
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return b.nibbles(kAt + 4, step) | byte_field(b.word(kAt), step, 1, 4);
  }

  static void to_packed(Block b) { transpose<8, 4>(b); }
  static void to_canonical(Block b) { transpose<4, 8>(b); }

  template <int kRows, int kColumns>
  static TQ_INLINE void transpose(Block b) {
    const U32 bits = b.word(kAt);
    U32 moved{};
    for (int i = 0; i < 32; ++i) moved |= (bits >> i & 1) << (i % kColumns * kRows + i / kColumns);
    b.set_word(kAt, 0, moved);
  }
};

struct q5_0 : FiveBitCodes<2> {
  static constexpr FormatId kId = FormatId::q5_0;
  static constexpr Scheme kScheme{.magnitude = 16, .offset = 16};
  static constexpr Fields kFields[] = {{2, 1}, {4, 5}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
};

}  // namespace tq::TQ_ISA
