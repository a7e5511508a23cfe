// FPx: 32 codes of b bits, in b words. There is no scale in the block: each row has one.
//
// Canonically the words are a bit stream. Packed, they are those of dense_codes.h.
#pragma once

#include "cpu/formats/common/dense_codes.h"
#include "cpu/formats/common/minifloat.h"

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

  // A step's codes, in the low bits of a byte each. The bits above them are not cleared.
  static TQ_INLINE U32 elements(Block b, int step) { return DenseCodes<kBits>{b, 0}.raw(step); }

  static TQ_INLINE F32 scale(Block) { return splat(Element::kUnit); }

  static TQ_INLINE U32 codes(Block b, int step) {
    const U32 bits = elements(b, step);
    if constexpr (kBits <= 4) {
      static constexpr ByteTable kTable =
          table_of([](int i) { return Element::units(i) + kScheme.offset; });
      return look_up(kTable.bytes, byte_field(bits, 0, 4));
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
    U32 steps[8] = {};
    TQ_UNROLL for (int step = 0; step < 8; ++step) {
      const int bit = 4 * step * kBits, word = bit / 32, shift = bit % 32;
      U32 stream = b.word(0, word) >> shift;
      if (shift + 4 * kBits > 32) stream |= b.word(0, word + 1) << (32 - shift);
      TQ_UNROLL for (int i = 0; i < 4; ++i) steps[step] |= (stream >> i * kBits & kCodeMask)
                                                           << 8 * i;
    }
    DenseCodes<kBits>{b, 0}.write(steps);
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
