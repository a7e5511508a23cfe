// What the formats with a codebook share.
//
// An octet is eight weights of each row as 4-bit codes, a step in the low nibbles and the next in
// the high ones: a digit from the codebook, and a sign in bit 3. So one gather serves two steps,
// and a byte shuffle gives their levels.
//
// The signs of four octets fill a word. Packed, bit j of each nibble belongs to octet j, so that a
// shift and a mask put them in place.
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

template <Scheme S>
constexpr ByteTable levels_of(const int8_t (&levels)[16]) {
  return table_of([&](int code) { return levels[code] + S.offset; });
}

TQ_INLINE U32 bit_field(U32 v, int from, int width, int to = 0) {
  const uint32_t mask = (1u << width) - 1;
  if (!__builtin_constant_p(from)) return (v >> from & mask) << to;
  if (from + width == 32 && to == 0) return v >> from;
  return (from >= to ? v >> (from - to) : v << (to - from)) & (mask << to);
}

// Between a byte of signs for each octet and the packed order, either way.
TQ_INLINE U32 transposed_signs(U32 v) {
  const auto swap = [&](uint32_t mask, int distance) TQ_INLINE_LAMBDA {
    const U32 differing = (v ^ v >> distance) & mask;
    v ^= differing | differing << distance;
  };
  swap(0x0000cccc, 14), swap(0x00aa00aa, 7);
  return v;
}

TQ_INLINE U32 with_signs(U32 digits, U32 signs, unsigned octet) {
  return digits | (signs << (3 - octet % 4) & 0x88888888u);
}

TQ_INLINE U32 with_one_sign(U32 digits, U32 word, int bit) {
  return digits | (U32(I32(word << (31 - bit)) >> 31) & 0x88888888u);
}

// Where an octet has seven signs, its eighth is their parity, and the top nibble of a packed word
// holds something else.
TQ_INLINE U32 with_parities(U32 signs) {
  U32 folded = signs ^ signs << 16;
  folded ^= folded << 8;
  return signs ^ ((folded ^ folded << 4) & 0xf0000000u);
}

// For a format whose 256 signs begin at byte kOffset.
template <int kOffset>
struct WholeSigns {
  static TQ_INLINE U32 signs(Block b, unsigned octet) { return b.word(kOffset, octet / 4); }
  static void to_packed(Block b) {
    for (int i = 0; i < 8; ++i) b.set_word(kOffset, i, transposed_signs(b.word(kOffset, i)));
  }
  static void to_canonical(Block b) { to_packed(b); }
};

// For one with eight words of | 4 times 7 signs | s: 4 bits |, kStride words apart.
template <int kOffset, int kStride>
struct SignsAndScales {
  static TQ_INLINE U32 word(Block b, int group) { return b.word(kOffset, kStride * group); }
  static TQ_INLINE U32 signs(Block b, unsigned octet) { return with_parities(word(b, octet / 4)); }
  static TQ_INLINE U32 group_scales(Block b, int quad) {
    U32 scales = U32{} + in_each_byte(1);
    TQ_UNROLL for (int i = 0; i < 4; ++i) scales |= word(b, 4 * quad + i) >> 28 << (8 * i + 1);
    return scales;
  }

  static void to_packed(Block b) {
    for (int group = 0; group < 8; ++group) {
      const U32 stored = word(b, group);
      U32 bytes{};
      TQ_UNROLL for (int j = 0; j < 4; ++j) {
        bytes |= bit_field(stored, 7 * j, 7, 8 * j) | bit_field(stored, 28 + j, 1, 8 * j + 7);
      }
      b.set_word(kOffset, kStride * group, transposed_signs(bytes));
    }
  }
  static void to_canonical(Block b) {
    for (int group = 0; group < 8; ++group) {
      const U32 bytes = transposed_signs(word(b, group));
      U32 stored{};
      TQ_UNROLL for (int j = 0; j < 4; ++j) {
        stored |= bit_field(bytes, 8 * j, 7, 7 * j) | bit_field(bytes, 8 * j + 7, 1, 28 + j);
      }
      b.set_word(kOffset, kStride * group, stored);
    }
  }
};

// 2 * s + 1 in a byte each, for the lowest four fields s of kWidth bits.
template <int kWidth>
TQ_INLINE U32 odd_scales(U32 fields) {
  return spread_to_bytes<kWidth>(fields) << 1 | in_each_byte(1);
}

}  // namespace tq::TQ_ISA
