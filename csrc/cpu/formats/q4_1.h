// q4_1: | scale: FP16 | minimum: FP16 | 32 nibbles |
#pragma once

#include "cpu/formats/common/block.h"
#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA {

struct q4_1 : Described<FormatId::q4_1> {
  static constexpr Scheme kScheme{.magnitude = 15, .has_minimum = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 4}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE F32 minimum(Block b) { return b.half(2); }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.nibbles(4, step); }
};

namespace quantize {

template <>
inline void encode<FormatId::q4_1>(Weights x, ByteWriter out) {
  const AffineBlock<q4_1> block(x);
  out.half(block.scale);
  out.half(block.offset);
  out.fields<4, 16>(block.codes, 32);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
