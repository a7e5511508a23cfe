// AVX2; see portable.h. Shuffles across the two halves of a register are slow, so codes are kept
// where an in-half shuffle widens them: word w of half h holds codes 8w + 4h to 8w + 4h + 3.
#pragma once

#include "cpu/kernels/convert.h"

namespace tq::avx2::attention {

inline constexpr int kPanelVectors = 2;
inline constexpr int kTileHeight = 6;

using Codes = U32;

TQ_INLINE U32 shuffle_bytes(U32 v, U32 order) {
  return U32(_mm256_shuffle_epi8(__m256i(v), __m256i(order)));
}

TQ_INLINE Codes nibbles(const uint8_t* source) {
  const U32 bytes = U32(_mm256_broadcastsi128_si256(load<__m128i>(source)));
  const U32 words = shuffle_bytes(bytes, U32{0, 2, 0, 2, 1, 3, 1, 3} * 0x04040404u + 0x03020100u);
  return words >> U32{0, 0, 4, 4, 0, 0, 4, 4} & 0x0f0f0f0fu;
}

TQ_INLINE Codes with_fifth_bits(Codes codes, const uint8_t* source) {
  const U32 bytes = shuffle_bytes(splat_word(source), U32{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101u);
  const U32 bit = U32{1, 1, 1, 1, 16, 16, 16, 16} * 0x08040201u;
  return codes | (U32(U8(bytes & bit) == U8(bit)) & 0x10101010u);
}

TQ_INLINE Codes mapped(Codes codes, const int8_t (&table)[16]) { return look_up(table, codes); }

TQ_INLINE I32 widen_codes(Codes codes, int index) {
  return I32(shuffle_bytes(codes, U32{0, 1, 2, 3, 0, 1, 2, 3} + (0x80808000u + 4 * index)));
}

TQ_INLINE I32 widen_signed(const uint8_t* source, int index) {
  source += index * kLanes;
  return I32(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source))));
}

#define TQ_WIDENS_TO_SHORTS
TQ_INLINE U32 signed_shorts(const uint8_t* source) {
  return U32(_mm256_cvtepi8_epi16(load<__m128i>(source)));
}

}  // namespace tq::avx2::attention
