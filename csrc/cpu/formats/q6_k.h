// q6_k: | 256 nibbles | 256 high 2 bits | 16 group scales: signed bytes | scale: FP16 |
#pragma once

#include "cpu/formats/common/dense_codes.h"
#include "cpu/formats/q2_k.h"
#include "cpu/quantize/kernels/blocks256.h"

namespace tq::TQ_ISA {

struct q6_k : Described<FormatId::q6_k>, SplitCodes<q6_k, 6, 0, 256, 4> {
  static constexpr Scheme kScheme{.block = kBlock, .group = 16, .magnitude = 32, .offset = 32};
  static constexpr Fields kFields[] = {{4, 52}, {2, 1}};

  static TQ_INLINE F32 scale(Block b) { return b.half(208); }
  // Packed, these come first.
  static TQ_INLINE U32 group_scales(Block b, int quad) { return b.word(0, quad); }
  // Each 64 bytes of nibbles hold 128 weights, the low nibbles first.
  static TQ_INLINE Piece low_piece(unsigned step) {
    return {4 * (step / 32 * 16 + step % 16), step / 16 % 2 * 4, 4};
  }
  static TQ_INLINE Piece high_piece(unsigned step) { return two_bit_piece(128, step); }
};

namespace quantize {

template <>
inline void encode<FormatId::q6_k>(Weights x, ByteWriter out) {
  const ScaledGroups<q6_k, IntegerGrid<-128, 127>> block(x);
  out.fields<4, 64>(block.codes, 256);
  out.fields<2, 32>(block.codes, 256, 4);
  for (const Ints& multiple : block.multiples) out.byte(multiple - 128);
  out.half(block.unit);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
