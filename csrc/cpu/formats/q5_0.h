// q5_0: | scale: FP16 | 32 fifth bits | 32 nibbles |
#pragma once

#include "cpu/formats/common/dense_codes.h"
#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA {

// The codes of a block whose fifth bits are at kAt, with the nibbles after them. Weight k has bit
// k, which a transposition moves to bit k / 4 of byte k % 4, so that a step is one piece.
template <int kAt>
struct FiveBitCodes : SplitCodes<FiveBitCodes<kAt>, 5, kAt, 32> {
  using Split = typename FiveBitCodes::SplitCodes;

  static TQ_INLINE Piece low_piece(unsigned step) { return nibble_piece(kAt + 4, step); }
  static TQ_INLINE Piece high_piece(unsigned step) { return {kAt, step, 1}; }

  static void to_packed(Block b) { transpose<8, 4>(b), Split::to_packed(b); }
  static void to_canonical(Block b) { Split::to_canonical(b), transpose<4, 8>(b); }

  template <int kRows, int kColumns>
  static TQ_INLINE void transpose(Block b) {
    const U32 bits = b.word(kAt);
    U32 moved{};
    for (int i = 0; i < 32; ++i) moved |= (bits >> i & 1) << (i % kColumns * kRows + i / kColumns);
    b.set_word(kAt, 0, moved);
  }
};

struct q5_0 : Described<FormatId::q5_0>, FiveBitCodes<2> {
  static constexpr Scheme kScheme{.magnitude = 16, .offset = 16};
  static constexpr Fields kFields[] = {{2, 1}, {4, 5}};

  static TQ_INLINE F32 scale(Block b) { return b.half(0); }
};

namespace quantize {

template <>
inline void encode<FormatId::q5_0>(Weights x, ByteWriter out) {
  const ScaledBlock<q5_0> block(x);
  out.half(block.scale);
  out.fields<1, 1>(block.codes, 32, 4);
  out.fields<4, 16>(block.codes, 32);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
