// tq2_0: | 256 2-bit codes, as in q2_k | scale: FP16 |
#pragma once

#include "cpu/formats/q2_k.h"

namespace tq::TQ_ISA {

// A block is one group, which kernels take as eight with a scale of 1.
struct Ternary {
  static TQ_INLINE U32 group_scales(Block, int) { return U32{} + in_each_byte(1); }
};

struct tq2_0 : Described<FormatId::tq2_0>, Ternary {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 2, .offset = 1};
  static constexpr Fields kFields[] = {{4, 16}, {2, 1}};

  static TQ_INLINE F32 scale(Block b) { return b.half(64); }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.bits(two_bit_piece(0, step)); }
};

}  // namespace tq::TQ_ISA
