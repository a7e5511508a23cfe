// AVX-512; see portable.h. A block is two vectors, and its codes are widened from the start.
#pragma once

#include "cpu/kernels/convert.h"

namespace tq::avx512::attention {

inline constexpr int kPanelVectors = 2;
inline constexpr int kTileHeight = 12;

struct Codes {
  U32 halves[2];
};

TQ_INLINE Codes nibbles(const uint8_t* source) {
  const U32 bytes = widen(load<Bytes>(source));
  return {{bytes & 15, bytes >> 4}};
}

TQ_INLINE Codes with_fifth_bits(Codes codes, const uint8_t* source) {
  TQ_UNROLL for (int i = 0; i < 2; ++i) {
    const __m512i half = __m512i(codes.halves[i]);
    const __mmask16 bits = load<uint16_t>(source + 2 * i);
    codes.halves[i] = U32(_mm512_mask_or_epi32(half, bits, half, __m512i(U32{} + 16)));
  }
  return codes;
}

// The three high bytes of a lane get their top bits set, which makes the look-up clear them.
TQ_INLINE Codes mapped(Codes codes, const int8_t (&table)[16]) {
  return {{look_up(table, codes.halves[0] | 0x80808000u),
           look_up(table, codes.halves[1] | 0x80808000u)}};
}

TQ_INLINE I32 widen_codes(Codes codes, int index) { return I32(codes.halves[index]); }

TQ_INLINE I32 widen_signed(const uint8_t* source, int index) {
  source += index * kLanes;
  return I32(_mm512_maskz_cvtepi8_epi32(kAll, load<__m128i>(source)));
}

#define TQ_WIDENS_TO_SHORTS
TQ_INLINE U32 signed_shorts(const uint8_t* source) {
  return U32(_mm512_cvtepi8_epi16(load<__m256i>(source)));
}

}  // namespace tq::avx512::attention
