// Stands in for the compiler's header, so that the shipped AVX-512 source runs on an AVX2 CPU.
// SIMDe does the work. What its version 0.7 lacks is made here of the same instruction on halves.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// The emulated CPU has every feature, so that the kernels for BF16 pairs run too.
#define __builtin_cpu_supports(feature) true
#define __builtin_cpu_is(vendor) true

#define TQ_ACCUMULATE(instruction, sum, a, b) \
  sum = decltype(sum)(emulated::instruction(__m512i(sum), __m512i(a), __m512i(b)))

#define _mm512_maskz_cvtepi8_epi32 emulated::cvtepi8_epi32
#define _mm512_maskz_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_maskz_cvtepu16_epi32 emulated::cvtepu16_epi32
#define _mm512_mask_i32gather_epi32(_, mask, at, table, scale) \
  emulated::gather<scale>(mask, at, table)
#define _mm512_maskz_cvtph_ps emulated::cvtph_ps
#define _mm512_maskz_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_maskz_cvtps_ph(mask, v, rounding) emulated::cvtps_ph<rounding>(mask, v)
#define _mm512_maskz_permute_ps(mask, v, order) emulated::permute_ps<order>(mask, v)

namespace emulated {
namespace {

union Halves {
  __m512i whole;
  __m512 floats;
  __m256i integer[2];
  __m256 real[2];
};

inline __m512i join(__mmask16 mask, __m256i low, __m256i high) {
  return simde_mm512_maskz_mov_epi32(mask, Halves{.integer = {low, high}}.whole);
}
inline __m512 join(__mmask16 mask, __m256 low, __m256 high) {
  return __m512(join(mask, __m256i(low), __m256i(high)));
}
inline __m256 half(__m512 v, int index) { return Halves{.floats = v}.real[index]; }
inline __m128i lower(__m256i v) { return _mm256_castsi256_si128(v); }
inline __m128i upper(__m256i v) { return _mm256_extracti128_si256(v, 1); }

template <int kScale>
inline __m512i gather(__mmask16 mask, __m512i at, const void* table) {
  const auto part = [&](int i) {
    return _mm256_i32gather_epi32((const int*)table, Halves{at}.integer[i], kScale);
  };
  return join(mask, part(0), part(1));
}
inline __m512i cvtepi8_epi32(__mmask16 mask, __m128i v) {
  return join(mask, _mm256_cvtepi8_epi32(v), _mm256_cvtepi8_epi32(_mm_unpackhi_epi64(v, v)));
}
inline __m512i cvtepu8_epi32(__mmask16 mask, __m128i v) {
  return join(mask, _mm256_cvtepu8_epi32(v), _mm256_cvtepu8_epi32(_mm_unpackhi_epi64(v, v)));
}
inline __m512i cvtepu16_epi32(__mmask16 mask, __m256i v) {
  return join(mask, _mm256_cvtepu16_epi32(lower(v)), _mm256_cvtepu16_epi32(upper(v)));
}
inline __m512 cvtph_ps(__mmask16 mask, __m256i v) {
  return join(mask, _mm256_cvtph_ps(lower(v)), _mm256_cvtph_ps(upper(v)));
}
inline __m512i cvtps_epi32(__mmask16 mask, __m512 v) {
  return join(mask, _mm256_cvtps_epi32(half(v, 0)), _mm256_cvtps_epi32(half(v, 1)));
}
template <int kRounding>
inline __m256i cvtps_ph(__mmask16 mask, __m512 v) {
  v = simde_mm512_maskz_mov_ps(mask, v);
  return _mm256_setr_m128i(_mm256_cvtps_ph(half(v, 0), kRounding),
                           _mm256_cvtps_ph(half(v, 1), kRounding));
}
template <int kOrder>
inline __m512 permute_ps(__mmask16 mask, __m512 v) {
  return join(mask, _mm256_permute_ps(half(v, 0), kOrder), _mm256_permute_ps(half(v, 1), kOrder));
}

inline __m512i vpdpbusd(__m512i sum, __m512i a, __m512i b) {
  return simde_mm512_dpbusd_epi32(sum, a, b);
}
inline __m512i vpdpwssd(__m512i sum, __m512i a, __m512i b) {
  return simde_mm512_dpwssd_epi32(sum, a, b);
}

// Adds the odd pair's product and then the even one's. Unlike the instruction, it keeps subnormals.
inline __m512i vdpbf16ps(__m512i sum, __m512i a, __m512i b) {
  const auto odd = [](__m512i v) { return __m512(__v16su(v) & 0xffff0000u); };
  const auto even = [](__m512i v) { return __m512(__v16su(v) << 16); };
  return __m512i(__m512(sum) + odd(a) * odd(b) + even(a) * even(b));
}

}  // namespace
}  // namespace emulated
