// NEON; see portable.h. A block is two vectors of bytes, and tbl widens any four of them at once.
#pragma once

#include "cpu/kernels/convert.h"

namespace tq::TQ_ISA::attention {

inline constexpr int kPanelVectors = 2;
inline constexpr int kTileHeight = 12;

struct Codes {
  U8 halves[2];
};

TQ_INLINE Codes nibbles(const uint8_t* source) {
  const U8 bytes = load<U8>(source);
  return {{bytes & 15, bytes >> 4}};
}

TQ_INLINE Codes with_fifth_bits(Codes codes, const uint8_t* source) {
  const U8 bit = U8(U32{1, 16, 1, 16} * 0x08040201u), bytes = U8(splat_word(source));
  TQ_UNROLL for (uint32_t i = 0; i < 2; ++i) {
    const U8 own = vqtbl1q_u8(bytes, U8((U32{0, 0, 1, 1} + 2 * i) * 0x01010101u));
    codes.halves[i] -= vtstq_u8(own, bit) << 4;  // which is -16 where the bit is set
  }
  return codes;
}

TQ_INLINE Codes mapped(Codes codes, const int8_t (&table)[16]) {
  return {{U8(look_up(table, U32(codes.halves[0]))), U8(look_up(table, U32(codes.halves[1])))}};
}

// Indices past the vector give zeros.
TQ_INLINE I32 widen_codes(Codes codes, int index) {
  const U32 order = U32{0, 1, 2, 3} + (0x80808000u + index % 4 * 4);
  return I32(vqtbl1q_u8(codes.halves[index / 4], U8(order)));
}

// Vectors are widened in pairs, which share their first step.
TQ_INLINE I32 widen_signed(const uint8_t* source, int index) {
  const I16 eight = vmovl_s8(load<int8x8_t>(source + index / 2 * 8));
  return index % 2 ? vmovl_high_s16(eight) : vmovl_s16(vget_low_s16(eight));
}

}  // namespace tq::TQ_ISA::attention
