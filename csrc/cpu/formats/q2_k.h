// q2_k: | 16 of (group scale: 4 bits, group minimum: 4 bits) | 256 2-bit codes |
//       | scale: FP16 | minimum: FP16 |
#pragma once

#include "cpu/formats/common/block.h"
#include "cpu/quantize/kernels/blocks256.h"

namespace tq::TQ_ISA {

// A step of 256 2-bit fields at `offset`. Each 32 bytes hold 128 weights: the first 32 in their
// lowest two bits, and so on up.
TQ_INLINE Piece two_bit_piece(int offset, unsigned step) {
  return {offset + 4 * (step / 32 * 8 + step % 8), step / 8 % 4 * 2, 2};
}

struct q2_k : Described<FormatId::q2_k> {
  static constexpr Scheme kScheme{
      .block = kBlock, .group = 16, .magnitude = 3, .has_minimum = true};
  static constexpr Fields kFields[] = {{4, 20}, {2, 2}};

  static TQ_INLINE F32 scale(Block b) { return b.half(80); }
  static TQ_INLINE F32 minimum(Block b) { return b.half(82); }
  static TQ_INLINE U32 group_scales(Block b, int quad) { return byte_field(b.word(0, quad), 0, 4); }
  static TQ_INLINE U32 group_minimums(Block b, int quad) {
    return byte_field(b.word(0, quad), 4, 4);
  }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.bits(two_bit_piece(16, step)); }
};

namespace quantize {

template <>
inline void encode<FormatId::q2_k>(Weights x, ByteWriter out) {
  const AffineGroups<q2_k, IntegerGrid<0, 15>> block(x);
  for (int g = 0; g < 16; ++g) out.byte(block.multiples[g] | block.min_multiples[g] << 4);
  out.fields<2, 32>(block.codes, 256);
  out.half(block.unit);
  out.half(block.min_unit);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
