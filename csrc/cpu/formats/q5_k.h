// q5_k: | 16 bytes of scales, as in q4_k | 256 fifth bits | 256 nibbles |
#pragma once

#include "cpu/formats/common/dense_codes.h"
#include "cpu/formats/q4_k.h"
#include "cpu/quantize/kernels/blocks256.h"

namespace tq::TQ_ISA {

struct q5_k : Described<FormatId::q5_k>, SixBitScales, SplitCodes<q5_k, 5, 16, 256> {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 31, .has_minimum = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 43}};

  static TQ_INLINE Piece low_piece(unsigned step) { return wide_nibble_piece(48, step); }
  static TQ_INLINE Piece high_piece(unsigned step) { return {16 + 4 * (step % 8), step / 8, 1}; }
};

namespace quantize {

template <>
inline void encode<FormatId::q5_k>(Weights x, ByteWriter out) {
  const AffineGroups<q5_k, IntegerGrid<0, 63>> block(x);
  write_units_and_multiples(block, out);
  out.fields<1, 32>(block.codes, 256, 4);
  out.fields<4, 32>(block.codes, 256);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
