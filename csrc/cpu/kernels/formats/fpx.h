// FPx: 32 codes of b bits, in b words. There is no scale in the block: each row has one.
//
// Canonically the words are a bit stream. Packed, word i has the codes of step i in the low b bits
// of its bytes, so most steps cost only a load. The top bits of the words, taken in order, form a
// stream in each byte position that holds the other steps. For 6 bits, in each byte position:
//
//   word   0        1        2        3        4        5
//          66000000 66111111 66222222 77333333 77444444 77555555    (digits name the step)
#pragma once

#include "cpu/kernels/block.h"
#include "cpu/kernels/minifloat.h"

namespace tq::TQ_ISA {

template <FormatId kFormat>
struct Fpx {
  using Element = Minifloat<format_of(kFormat).exponent_bits, format_of(kFormat).mantissa_bits>;
  static constexpr int kBits = Element::kBits, kSpareBits = 8 - kBits;
  static constexpr uint32_t kCodeMask = (1u << kBits) - 1;

  // Values are whole multiples of a unit. If those fit a byte, integer kernels can use them; if
  // they also fit the unsigned range, AVX2's faster kind.
  static constexpr int kMaxUnits = Element::kMaxUnits;
  static constexpr bool kFitsInt8 = kMaxUnits <= INT8_MAX;

  static constexpr FormatId kId = kFormat;
  static constexpr Scheme kScheme =
      kMaxUnits <= 16 ? Scheme{.magnitude = 16, .offset = 16} : kSignedBytes;
  static constexpr Fields kFields[] = {{4, kBits}};

  // Calls move(word, bit in its bytes, bit in the code, width) for each piece of a later step.
  template <class Move>
  static TQ_INLINE void for_each_piece(int step, Move move) {
    const int begin = (step - kBits) * kBits, end = begin + kBits;
    TQ_UNROLL for (int word = 0; word < kBits; ++word) {
      const int base = word * kSpareBits;
      const int from = max(begin, base), to = min(end, base + kSpareBits);
      if (from < to) move(word, kBits + from - base, from - begin, to - from);
    }
  }

  // A step's codes, in the low bits of a byte each. The bits above them are not cleared.
  static TQ_INLINE U32 elements(Block b, int step) {
    if (step < kBits) return b.word(0, step);
    U32 codes{};
    for_each_piece(step, [&](int word, int from, int to, int width) TQ_INLINE_LAMBDA {
      codes |= byte_field(b.word(0, word), from, width, to);
    });
    return codes;
  }

  static TQ_INLINE F32 scale(Block) { return splat(Element::kUnit); }

  static TQ_INLINE U32 codes(Block b, int step) {
    const U32 bits = elements(b, step);
    if constexpr (kBits <= 4) {
      static constexpr auto kTable = [] {
        struct {
          int8_t codes[16];
        } table{};
        for (int i = 0; i < 16; ++i) table.codes[i] = Element::units(i) + kScheme.offset;
        return table;
      }();
      return look_up(kTable.codes, byte_field(bits, 0, 4));
    } else {
      // Units grow piecewise linearly with the code, twice as fast at each exponent past 1.
      static_assert(Element::kExponent <= 2);
      constexpr int8_t kBinade = 1 << Element::kMantissa;
      I8 units = I8(byte_field(bits, 0, kBits - 1));
      if constexpr (Element::kExponent == 2) {
        const I8 past_two = max(units - int8_t{2 * kBinade}, I8{});
        const I8 past_three = max(units - int8_t{3 * kBinade}, I8{});
        units += past_two + past_three + past_three;
      }
      return U32((I8(bits << kSpareBits) < 0 ? -units : units) + int8_t{kScheme.offset});
    }
  }

  static void to_packed(Block b) {
    U32 words[kBits] = {};
    TQ_UNROLL for (int step = 0; step < 8; ++step) {
      const int bit = 4 * step * kBits, word = bit / 32, shift = bit % 32;
      U32 stream = b.word(0, word) >> shift, codes{};
      if (shift + 4 * kBits > 32) stream |= b.word(0, word + 1) << (32 - shift);
      TQ_UNROLL for (int i = 0; i < 4; ++i) codes |= (stream >> i * kBits & kCodeMask) << 8 * i;
      if (step < kBits) words[step] |= codes;
      for_each_piece(step, [&](int word, int to, int from, int width) TQ_INLINE_LAMBDA {
        words[word] |= byte_field(codes, from, width, to);
      });
    }
    for (int i = 0; i < kBits; ++i) b.set_word(0, i, words[i]);
  }

  static void to_canonical(Block b) {
    U32 words[kBits] = {};
    TQ_UNROLL for (int step = 0; step < 8; ++step) {
      const int bit = 4 * step * kBits, word = bit / 32, shift = bit % 32;
      const U32 codes = elements(b, step);
      U32 stream{};
      TQ_UNROLL for (int i = 0; i < 4; ++i) stream |= (codes >> 8 * i & kCodeMask) << i * kBits;
      words[word] |= stream << shift;
      if (shift + 4 * kBits > 32) words[word + 1] |= stream >> (32 - shift);
    }
    for (int i = 0; i < kBits; ++i) b.set_word(0, i, words[i]);
  }
};

#define TQ_ALIAS(name, ...) using name = Fpx<FormatId::name>;
TQ_FPX_FORMATS(TQ_ALIAS)
#undef TQ_ALIAS

}  // namespace tq::TQ_ISA
