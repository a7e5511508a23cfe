// iq4_xs: | scale: FP16 | 8 group scales: high 2 bits, then low 4 bits |
//         | 8 groups of 32 nibbles, as in iq4_nl |
#pragma once

#include "cpu/formats/iq4_nl.h"
#include "cpu/quantize/kernels/blocks256.h"

namespace tq::TQ_ISA {

struct iq4_xs : Described<FormatId::iq4_xs> {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 128, .is_signed = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 33}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    const U32 low = spread_to_bytes<4>(b.word(4) >> 16 * quad),
              high = spread_to_bytes<2>(b.u16(2) >> 8 * quad);
    return subtract_bytes(low | high << 4, 32);
  }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return look_up(kIq4Levels, b.nibbles(8 + step / 8 * 16, step % 8));
  }
};

namespace quantize {

template <>
inline void encode<FormatId::iq4_xs>(Weights x, ByteWriter out) {
  const ScaledGroups<iq4_xs, IntegerGrid<-32, 31>> block(x);
  out.half(block.unit);
  out.fields<2, 1>(block.multiples, 8, 4);
  out.fields<4, 1>(block.multiples, 8);
  out.fields<4, 16>(block.codes, 256);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
