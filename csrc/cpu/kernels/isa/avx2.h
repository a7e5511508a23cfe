// AVX2 with FMA and F16C: a panel's 16 rows are two vectors.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <bit>

#include "cpu/formats/common/scheme.h"
#include "cpu/kernels/vector.h"

namespace tq::avx2 {

inline constexpr int kRegisters = 16;
inline constexpr bool kShiftsBytes = false;

// Two weight vectors by four tokens of integer sums, or by six of float sums.
inline constexpr int kTileVectors = 2;
inline constexpr int kInt8TileTokens = 4;
inline constexpr int kFloatTileTokens = 6;
inline constexpr int kDecodeTokens = 4;

TQ_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
TQ_INLINE I32 round_to_int(F32 v) { return I32(_mm256_cvtps_epi32(v)); }
TQ_INLINE F32 from_halves(Shorts v) { return _mm256_cvtph_ps(__m128i(v)); }
TQ_INLINE Shorts to_halves(F32 v) { return Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
TQ_INLINE U32 widen(Shorts v) { return U32(_mm256_cvtepu16_epi32(__m128i(v))); }
TQ_INLINE U32 widen(Bytes v) { return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(int64_t(v)))); }

TQ_INLINE __m128i lower(__m256i v) { return _mm256_castsi256_si128(v); }
TQ_INLINE __m128i upper(__m256i v) { return _mm256_extracti128_si256(v, 1); }

TQ_INLINE Shorts low_shorts(U32 v) {
  return Shorts(_mm_packus_epi32(lower(__m256i(v)), upper(__m256i(v))));
}

TQ_INLINE Bytes low_bytes(I32 v) {
  const __m128i shorts = _mm_packs_epi32(lower(__m256i(v)), upper(__m256i(v)));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

TQ_INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return U32(_mm256_shuffle_epi8(entries, __m256i(indices)));
}

// On a Zen 3 these loads outrun vpgatherdd, and indices come sooner from registers than from a
// store.
TQ_INLINE U32 gather(const uint32_t* table, U32 indices) {
  const auto four = [&](__m128i at) TQ_INLINE_LAMBDA {
    const uint64_t low = _mm_cvtsi128_si64(at), high = _mm_extract_epi64(at, 1);
    return _mm_setr_epi32(table[uint32_t(low)], table[low >> 32], table[uint32_t(high)],
                          table[high >> 32]);
  };
  return U32(_mm256_set_m128i(four(upper(__m256i(indices))), four(lower(__m256i(indices)))));
}

TQ_INLINE U32 gather(const uint32_t* table, const uint8_t* words, int byte) {
  const auto entry = [&](int lane) TQ_INLINE_LAMBDA { return table[words[4 * lane + byte]]; };
  return U32{entry(0), entry(1), entry(2), entry(3), entry(4), entry(5), entry(6), entry(7)};
}

// Stops the compiler from regrouping a chain of additions into a tree, which would spill.
TQ_INLINE I32 pinned(I32 v) {
  asm("" : "+x"(v));
  return v;
}

TQ_INLINE U32 as_pairs(U32 v) { return v; }

TQ_INLINE I32 add_pair_products(I32 sum, U32 a, U32 b) {
  return pinned(sum + I32(_mm256_madd_epi16(__m256i(a), __m256i(b))));
}

TQ_INLINE I32 add_pair_products(I32 sum, U32 a, const int16_t* pairs, int index) {
  return add_pair_products(sum, a, splat_word(pairs + 2 * index));
}

// See Dot in portable.h. vpmaddubsw leaves two int16 in a lane, and a run adds those up as they
// are, widening once at its end. The additions may wrap on the way: only the run's final value,
// in which `start` has cancelled the offset, has to fit.
//
// Signed bytes use code * x = |code| * (x * sign(code)), and their runs are one step long. |-128|
// is right as an unsigned byte, and x is never -128.
template <Scheme S>
struct Dot {
  static constexpr int kStepsThatFit = INT16_MAX / (2 * S.magnitude * kMaxActivation);
  static constexpr int kRunSteps =
      std::min<int>(std::bit_floor<unsigned>(kStepsThatFit), S.group_steps);
  static constexpr int kOffset = S.offset;
  static_assert(kRunSteps >= 1);

  static TQ_INLINE int32_t start(int low_pairs, int high_pairs) {
    return uint16_t(-kOffset * low_pairs) | uint32_t(-kOffset * high_pairs) << 16;
  }
  static TQ_INLINE U32 operand(U32 codes) { return codes; }
  static TQ_INLINE I32 first(U32 operand, const int8_t* group, int step) {
    const __m256i codes = __m256i(operand), four = __m256i(splat_word(group + 4 * step));
    if (!S.is_signed) return I32(_mm256_maddubs_epi16(codes, four));
    return I32(_mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(four, codes)));
  }
  static TQ_INLINE I32 add(I32 run, U32 operand, const int8_t* group, int step) {
    return pinned(I32(U16(run) + U16(first(operand, group, step))));
  }
  static TQ_INLINE I32 add_total(I32 sum, I32 run) {
    return add_pair_products(sum, U32(run), U32{} + 0x00010001u);
  }
  static TQ_INLINE I32 multiplier(U32 scales, int index) {
    const U32 byte = U32{0, 4, 8, 12, 0, 4, 8, 12} + index;
    const auto spread = [&](U32 order) TQ_INLINE_LAMBDA {
      return I16(_mm256_shuffle_epi8(__m256i(scales), __m256i(order)));
    };
    if (S.has_minimum) return I32(spread(byte * 0x00010001u | 0x80008000u));  // not negative
    return I32(spread(byte * 0x01000100u) >> 8);
  }
  static TQ_INLINE I32 add_scaled(I32 sum, I32 run, I32 multiplier) {
    return add_pair_products(sum, U32(run), U32(multiplier));
  }
};

// See Decoder in portable.h. Codes become FP16 by moving bits, and F16C widens subnormals at full
// speed, whatever the flush-to-zero mode.
template <class M>
struct Decoder {
  static constexpr float kCorrection = M::kHalfCorrection;

  static TQ_INLINE void decode(U32 codes, F32 (&values)[4]) {
    // From four codes in each row, to codes 0 and 1 of all rows and then codes 2 and 3.
    const U16 order{0x100, 0x504, 0x908, 0xd0c, 0x302, 0x706, 0xb0a, 0xf0e,
                    0x100, 0x504, 0x908, 0xd0c, 0x302, 0x706, 0xb0a, 0xf0e};
    const U16 pairs =
        U16(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(codes), __m256i(order)), 0xd8));
    const __m256i even = __m256i(M::as_halves(pairs << (16 - M::kBits)));
    const __m256i odd = __m256i(M::as_halves(pairs << (8 - M::kBits)));
    values[0] = _mm256_cvtph_ps(lower(even));
    values[1] = _mm256_cvtph_ps(lower(odd));
    values[2] = _mm256_cvtph_ps(upper(even));
    values[3] = _mm256_cvtph_ps(upper(odd));
  }

  // For short_decode.h, as is the next: lanes that fit an int16, each four in the order 0, 2, 1, 3.
  static TQ_INLINE Shorts paired(I32 v) {
    const __m256i paired = _mm256_shuffle_epi32(__m256i(v), 0xd8);
    return Shorts(_mm_packs_epi32(lower(paired), upper(paired)));
  }

  // The values in units, as int16; codes 0 and 2 of each row, then 1 and 3.
  static TQ_INLINE void as_units(U32 codes, U32 (&pairs)[2])
    requires(M::kExponent <= 3)
  {
    const auto product = [](U8 a, U32 b) TQ_INLINE_LAMBDA {
      return U32(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
    };
    if constexpr (M::kBits <= 4) {
      static constexpr ByteTable kUnits = table_of(M::units);
      const U32 units = look_up(kUnits.bytes, codes & in_each_byte(15));
      pairs[0] = product(U8(U16{} + 1), units);
      pairs[1] = U32(I16(units) >> 8);
    } else {
      // A value is its significand times a signed power of two. A subnormal code is less than its
      // mantissa with the hidden bit, and no other is.
      constexpr uint8_t kHidden = 1 << M::kMantissa;
      static constexpr ByteTable kPowers = table_of([](int i) {
        const int code = i << M::kMantissa, exponent = code & (M::kSign - 1);
        return M::units(exponent ? code : code + kHidden) / kHidden;
      });
      const U32 powers = look_up(kPowers.bytes, codes >> M::kMantissa & in_each_byte(15));
      const U8 significands =
          min(U8(codes) & uint8_t{M::kSign - 1}, (U8(codes) & uint8_t{kHidden - 1}) | kHidden);
      pairs[0] = product(U8(U16(significands) & 0x00ff), powers);
      pairs[1] = product(U8(U16(significands) & 0xff00), powers);
    }
  }
};

struct BFloatPairs {};
struct Int8Matrices {};

}  // namespace tq::avx2
