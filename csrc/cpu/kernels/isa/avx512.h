// AVX-512 with VNNI: a panel's 16 rows are one vector, and vpdpbusd does a whole step.
#pragma once

#include <immintrin.h>

#include "cpu/formats/common/scheme.h"
#include "cpu/kernels/vector.h"

namespace tq::avx512 {

inline constexpr int kRegisters = 32;
inline constexpr bool kShiftsBytes = false;

// Two weight vectors by six tokens, each with an integer and a float sum.
inline constexpr int kTileVectors = 2;
inline constexpr int kInt8TileTokens = 6;
inline constexpr int kFloatTileTokens = 12;
inline constexpr int kDecodeTokens = 4;

inline constexpr __mmask16 kAll = 0xffff;  // GCC 12 warns about the unmasked intrinsics

TQ_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
TQ_INLINE I32 round_to_int(F32 v) { return I32(_mm512_maskz_cvtps_epi32(kAll, v)); }
TQ_INLINE F32 from_halves(Shorts v) { return _mm512_maskz_cvtph_ps(kAll, __m256i(v)); }
TQ_INLINE Shorts to_halves(F32 v) {
  return Shorts(_mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT));
}
TQ_INLINE U32 widen(Shorts v) { return U32(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(v))); }
TQ_INLINE U32 widen(Bytes v) { return U32(_mm512_maskz_cvtepu8_epi32(kAll, __m128i(v))); }
TQ_INLINE Shorts low_shorts(U32 v) { return convert<Shorts>(v); }
TQ_INLINE Bytes low_bytes(I32 v) { return convert<Bytes>(v); }

// table[i] for each byte i, which is below 16.
TQ_INLINE U32 look_up(const int8_t (&table)[16], U32 indices) {
  const __m512i entries = _mm512_maskz_broadcast_i32x4(kAll, load<__m128i>(table));
  return U32(_mm512_shuffle_epi8(entries, __m512i(indices)));
}

TQ_INLINE U32 gather(const uint32_t* table, U32 indices) {
  return U32(_mm512_mask_i32gather_epi32(__m512i{}, kAll, __m512i(indices), table, 4));
}

TQ_INLINE U32 gather(const uint32_t* table, const uint8_t* words, int byte) {
  return gather(table, load<U32>(words) >> 8 * byte & 0xff);
}

TQ_INLINE I32 pinned(I32 v) { return v; }

// Dot products are assembly because GCC copies the accumulator around their intrinsics. The tests'
// emulation of this instruction set has its own definition.
#ifndef TQ_ACCUMULATE
#define TQ_ACCUMULATE(instruction, sum, a, b) \
  asm(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

TQ_INLINE U32 as_pairs(U32 v) { return v; }

// sum + the products of the two pairs of int16 in each lane.
TQ_INLINE I32 add_pair_products(I32 sum, U32 a, U32 b) {
  TQ_ACCUMULATE(vpdpwssd, sum, a, b);
  return sum;
}

TQ_INLINE I32 add_pair_products(I32 sum, U32 a, const int16_t* pairs, int index) {
  return add_pair_products(sum, a, splat_word(pairs + 2 * index));
}

// See Dot in portable.h. vpdpbusd wants unsigned codes, so signed ones are moved up by 128.
template <Scheme S>
struct Dot {
  static constexpr int kRunSteps = S.group_steps;
  static constexpr int kOffset = S.is_signed ? 128 : S.offset;
  static constexpr bool kFitsInt16 = S.group * S.magnitude * kMaxActivation <= INT16_MAX;

  static TQ_INLINE int32_t start(int low_pairs, int high_pairs) {
    return -kOffset * (low_pairs + high_pairs);
  }
  static TQ_INLINE U32 operand(U32 codes) { return S.is_signed ? codes ^ 0x80808080u : codes; }
  static TQ_INLINE I32 add(I32 run, U32 operand, const int8_t* group, int step) {
    const U32 x = splat_word(group + 4 * step);
    TQ_ACCUMULATE(vpdpbusd, run, operand, x);
    return run;
  }
  static TQ_INLINE I32 first(U32 operand, const int8_t* group, int step) {
    return add(I32{}, operand, group, step);
  }
  static TQ_INLINE I32 add_total(I32 sum, I32 run) { return sum + run; }
  static TQ_INLINE I32 multiplier(U32 scales, int index) {
    return kFitsInt16 ? signed_byte(scales, index) & 0xffff : signed_byte(scales, index);
  }
  static TQ_INLINE I32 add_scaled(I32 sum, I32 run, I32 multiplier) {
    return kFitsInt16 ? add_pair_products(sum, U32(run), U32(multiplier)) : sum + run * multiplier;
  }
};

// See Decoder in portable.h. Every FPx value is exact in BF16, so a permute of 16-bit lanes looks
// up two codes in each row at once.
template <class M>
struct Decoder {
  static constexpr float kCorrection = 1;

  static constexpr struct Table {
    alignas(64) uint16_t bits[64];
    constexpr Table() : bits{} {
      for (int code = 0; code < 64; ++code) {
        const float size = M::units(code % M::kSign) * M::kUnit;
        bits[code] = __builtin_bit_cast(uint32_t, code& M::kSign ? -size : size) >> 16;
      }
    }
  } kTable{};

  // Each 16-bit lane holds a code in its low bits.
  static TQ_INLINE U32 as_bfloats(U32 codes) {
    const auto low = load<__m512i>(kTable.bits), high = load<__m512i>(kTable.bits + 32);
    if (M::kBits <= 5) return U32(_mm512_permutexvar_epi16(__m512i(codes), low));
    const U32 values = U32(_mm512_permutex2var_epi16(low, __m512i(codes), high));
    return M::kBits == 6 ? values : values | (codes << 9 & 0x80008000u);
  }

  static TQ_INLINE void decode(U32 codes, F32 (&values)[4]) {
    const U32 even = as_bfloats(codes), odd = as_bfloats(codes >> 8);
    values[0] = F32(even << 16);
    values[1] = F32(odd << 16);
    values[2] = F32(even & 0xffff0000u);
    values[3] = F32(odd & 0xffff0000u);
  }
};

// See bfloat_words.h. AVX512-BF16 is not required of this instruction set, and is used only where
// it doubles the rate: Intel's cores take at least as long over it as over two FMAs.
struct BFloatPairs {
  static bool pay() { return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"); }

  static TQ_INLINE F32 add_products(F32 sum, U32 a, U32 b) {
    TQ_ACCUMULATE(vdpbf16ps, sum, a, b);
    return sum;
  }

  // The top halves of each four floats, in the order 0, 2, 1, 3.
  static TQ_INLINE Shorts pair_up(F32 v) {
    return low_shorts(U32(_mm512_maskz_permute_ps(kAll, v, 0xd8)) >> 16);
  }
};

struct Int8Matrices {};

}  // namespace tq::avx512
