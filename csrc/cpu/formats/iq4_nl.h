// iq4_nl: | scale: FP16 | 32 nibbles, which index a table |
#pragma once

#include "cpu/formats/common/block.h"
#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA {

struct iq4_nl : Described<FormatId::iq4_nl> {
  static constexpr Scheme kScheme = kSignedBytes;
  static constexpr Fields kFields[] = {{2, 1}, {4, 4}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return look_up(kIq4Levels, b.nibbles(2, step));
  }
};

namespace quantize {

template <>
inline void encode<FormatId::iq4_nl>(Weights x, ByteWriter out) {
  const ScaledBlock<iq4_nl> block(x);
  out.half(block.scale);
  out.fields<4, 16>(block.codes, 32);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
