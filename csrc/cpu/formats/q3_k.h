// q3_k: | 256 third bits | 256 low 2 bits | 16 group scales: low 4 bits, then high 2 bits |
//       | scale: FP16 |
#pragma once

#include "cpu/formats/common/dense_codes.h"
#include "cpu/formats/q2_k.h"
#include "cpu/quantize/kernels/blocks256.h"

namespace tq::TQ_ISA {

struct q3_k : Described<FormatId::q3_k>, SplitCodes<q3_k, 3, 0, 256, 3> {
  static constexpr Scheme kScheme{.block = kBlock, .group = 16, .magnitude = 4, .offset = 4};
  static constexpr Fields kFields[] = {{4, 27}, {2, 1}};

  static TQ_INLINE F32 scale(Block b) { return b.half(108); }
  // Packed, these come first.
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    const U32 low = byte_field(b.word(0, quad % 2), quad / 2 * 4, 4);
    return subtract_bytes(low | byte_field(b.word(8), 2 * quad, 2, 4), 32);
  }
  static TQ_INLINE Piece low_piece(unsigned step) { return two_bit_piece(32, step); }
  static TQ_INLINE Piece high_piece(unsigned step) { return {4 * (step % 8), step / 8, 1}; }
};

namespace quantize {

template <>
inline void encode<FormatId::q3_k>(Weights x, ByteWriter out) {
  const ScaledGroups<q3_k, IntegerGrid<-32, 31>> block(x);
  out.fields<1, 32>(block.codes, 256, 2);
  out.fields<2, 32>(block.codes, 256);
  out.fields<4, 8>(block.multiples, 16);
  out.fields<2, 4>(block.multiples, 16, 4);
  out.half(block.unit);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
