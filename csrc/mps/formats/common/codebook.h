// What the formats with a codebook share. A piece is one row of eight digits, or two of four.
#pragma once

#include "formats/common/format.h"

TQ_INLINE Piece digits_of(uint row) { return centred(uint2(row, row >> 4) & 0x0f0f0f0fu, 0.0f); }

// Bit k of `minus` is the sign of weight k.
TQ_INLINE Piece with_signs(float4 low, float4 high, uint minus) {
  const uint4 low_bits = uint4(minus << 31, minus << 30, minus << 29, minus << 28);
  const uint4 high_bits = uint4(minus << 27, minus << 26, minus << 25, minus << 24);
  return {as_type<float4>(as_type<uint4>(low) | (low_bits & 0x80000000u)),
          as_type<float4>(as_type<uint4>(high) | (high_bits & 0x80000000u))};
}

// Seven signs, and an eighth that makes the count of minus signs even.
TQ_INLINE uint with_parity(uint minus) { return minus | popcount(minus) << 7; }

// | 4 times 7 signs | a scale of 4 bits |, at an even address.
TQ_INLINE uint seven_signs(const device uchar* word, uint piece) {
  const uint bits = uint(read_at<ushort>(word)) | uint(read_at<ushort>(word + 2)) << 16;
  return with_parity(bits >> (7 * piece) & 127u);
}

// (2 * s + 1) * unit
TQ_INLINE float2 odd_scaling(float unit, uint s) { return float2(unit * float(2 * s + 1), 0.0f); }

TQ_INLINE uint nibble_at(const device uchar* bytes, uint index) {
  return uint(bytes[index / 2]) >> (4 * (index % 2)) & 15u;
}

// 8, 25 and 43 for the digits 0, 1 and 2.
TQ_INLINE Piece two_bit_levels(uint row, uint minus) {
  const Piece d = digits_of(row);
  return with_signs((d.low * 0.5f + 16.5f) * d.low + 8.0f, (d.high * 0.5f + 16.5f) * d.high + 8.0f,
                    minus);
}

// digit - 1 ± 1/8, in eighths.
TQ_INLINE Piece one_bit_levels(uint row, uint minus) {
  const Piece d = digits_of(row);
  const float least = minus ? -9.0f : -7.0f;
  return {d.low * 8.0f + least, d.high * 8.0f + least};
}
