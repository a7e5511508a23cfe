// q4_k: | scale: FP16 | minimum: FP16 | 8 group scales and 8 minimums, 6 bits each | 256 nibbles |
#pragma once

#include "cpu/formats/common/block.h"
#include "cpu/quantize/kernels/blocks256.h"

namespace tq::TQ_ISA {

// The first 16 bytes of a q4_k or q5_k block. Groups 0 to 3 have their scales in the low 6 bits of
// one word, and their minimums in the next. Groups 4 to 7 use those words' top 2 bits, above a
// nibble of the third word.
struct SixBitScales {
  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
  static TQ_INLINE F32 minimum(Block b) { return b.half(2); }
  static TQ_INLINE U32 group_scales(Block b, int quad) { return six_bits(b, 0, quad); }
  static TQ_INLINE U32 group_minimums(Block b, int quad) { return six_bits(b, 1, quad); }

  static TQ_INLINE U32 six_bits(Block b, int word, int quad) {
    if (quad == 0) return byte_field(b.word(4, word), 0, 6);
    return byte_field(b.word(12), 4 * word, 4) | byte_field(b.word(4, word), 6, 2, 4);
  }
};

// A step of 256 nibbles at `offset`. Each 32 bytes hold 64 weights, the low nibbles first.
TQ_INLINE Piece wide_nibble_piece(int offset, unsigned step) {
  return {offset + 4 * (step / 16 * 8 + step % 8), step / 8 % 2 * 4, 4};
}

struct q4_k : Described<FormatId::q4_k>, SixBitScales {
  static constexpr Scheme kScheme{.block = kBlock, .magnitude = 15, .has_minimum = true};
  static constexpr Fields kFields[] = {{2, 2}, {4, 35}};

  static TQ_INLINE U32 codes(Block b, unsigned step) { return b.bits(wide_nibble_piece(16, step)); }
};

namespace quantize {

// What q4_k and q5_k start with. Groups 0 to 3 have their 6-bit multiples whole; those of groups
// 4 to 7 are split between the two spare bits above them and four bytes of nibbles.
template <class Block>
void write_units_and_multiples(const Block& block, ByteWriter& out) {
  const Ints *scales = block.multiples, *mins = block.min_multiples;
  out.half(block.unit);
  out.half(block.min_unit);
  for (int g = 0; g < 4; ++g) out.byte(scales[g] | (scales[g + 4] >> 4) << 6);
  for (int g = 0; g < 4; ++g) out.byte(mins[g] | (mins[g + 4] >> 4) << 6);
  for (int g = 4; g < 8; ++g) out.byte((scales[g] & 15) | mins[g] << 4);
}

template <>
inline void encode<FormatId::q4_k>(Weights x, ByteWriter out) {
  const AffineGroups<q4_k, IntegerGrid<0, 63>> block(x);
  write_units_and_multiples(block, out);
  out.fields<4, 32>(block.codes, 256);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
