// q8_0: | scale: FP16 | 32 signed bytes |
#pragma once

#include "cpu/formats/common/block.h"
#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA {

struct q8_0 : Described<FormatId::q8_0> {
  static constexpr Scheme kScheme = kSignedBytes;
  static constexpr Fields kFields[] = {{2, 1}, {4, 8}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.word(2, step); }
};

namespace quantize {

template <>
inline void encode<FormatId::q8_0>(Weights x, ByteWriter out) {
  const ScaledBlock<q8_0> block(x);
  out.half(block.scale);
  for (const Ints& code : block.codes) out.byte(code - 127);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
