// iq2_xs: | scale: FP16 | 32 of (index: 9 bits | 7 signs) | 16 group scales: nibbles |
//
// Packed, each four are a word of low bytes, and a word of signs with the ninth bits on top.
#pragma once

#include "cpu/formats/common/codebook.h"

namespace tq::TQ_ISA {

struct iq2_xs : Described<FormatId::iq2_xs>, SlowToUnpack {
  static constexpr Scheme kScheme{.block = kBlock, .group = 16, .magnitude = 43, .offset = 43};
  static constexpr Fields kFields[] = {{2, 1}, {4, 18}};
  static constexpr ByteTable kLevels = levels_of<kScheme>(kIq2Levels);

  static TQ_INLINE F32 scale(Block b) { return b.half(0) / 8; }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    return odd_scales<4>(b.word(66, quad / 2) >> quad % 2 * 16);
  }
  static TQ_INLINE U32 octet(Block b, unsigned i) {
    const U32 low = b.word(2, i / 4 * 2), signs = b.word(6, i / 4 * 2);
    const U32 indices = bit_field(low, i % 4 * 8, 8) | (signs >> (20 + i % 4) & 0x100);
    return with_signs(gather(kIq2XsCodebook, indices), with_parities(signs), i);
  }

  static void to_packed(Block b) {
    for (int word = 0; word < 16; word += 2) {
      U32 low{}, signs{};
      TQ_UNROLL for (int j = 0; j < 4; ++j) {
        const U32 stored = b.word(2, word + j / 2) >> j % 2 * 16;
        low |= bit_field(stored, 0, 8, 8 * j);
        signs |= bit_field(stored, 9, 7, 8 * j) | bit_field(stored, 8, 1, 8 * j + 7);
      }
      b.set_word(2, word, low), b.set_word(6, word, transposed_signs(signs));
    }
  }
  static void to_canonical(Block b) {
    for (int word = 0; word < 16; word += 2) {
      const U32 low = b.word(2, word), signs = transposed_signs(b.word(6, word));
      U32 stored[2] = {};
      TQ_UNROLL for (int j = 0; j < 4; ++j) {
        const U32 index = bit_field(low, 8 * j, 8) | bit_field(signs, 8 * j + 7, 1, 8);
        stored[j / 2] |= (index | bit_field(signs, 8 * j, 7, 9)) << j % 2 * 16;
      }
      b.set_word(2, word, stored[0]), b.set_word(6, word, stored[1]);
    }
  }
};

}  // namespace tq::TQ_ISA
