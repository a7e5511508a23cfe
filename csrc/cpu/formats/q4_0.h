// q4_0: | scale: FP16 | 32 nibbles |
#pragma once

#include "cpu/formats/common/block.h"
#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA {

struct q4_0 : Described<FormatId::q4_0> {
  static constexpr Scheme kScheme{.magnitude = 8, .offset = 8};
  static constexpr Fields kFields[] = {{2, 1}, {4, 4}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.nibbles(2, step); }
};

namespace quantize {

template <>
inline void encode<FormatId::q4_0>(Weights x, ByteWriter out) {
  const ScaledBlock<q4_0> block(x);
  out.half(block.scale);
  out.fields<4, 16>(block.codes, 32);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
