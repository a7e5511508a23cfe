// q5_1: | scale: FP16 | minimum: FP16 | 32 fifth bits | 32 nibbles |
#pragma once

#include "cpu/formats/q5_0.h"
#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA {

struct q5_1 : Described<FormatId::q5_1>, FiveBitCodes<4> {
  static constexpr Scheme kScheme{.magnitude = 31, .has_minimum = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 5}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE F32 minimum(Block b) { return b.half(2); }
};

namespace quantize {

template <>
inline void encode<FormatId::q5_1>(Weights x, ByteWriter out) {
  const AffineBlock<q5_1> block(x);
  out.half(block.scale);
  out.half(block.offset);
  out.fields<1, 1>(block.codes, 32, 4);
  out.fields<4, 16>(block.codes, 32);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
