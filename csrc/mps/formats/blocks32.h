// GGML's formats with 32 weights a block. Byte i of the nibbles holds weights i and i + 16.
#pragma once

#include "formats/format.h"

template <uint kAlignment>
TQ_INLINE uint2 nibbles_at(const device uchar* nibbles, uint run, uint part) {
  return byte_fields<4>(eight_bytes<kAlignment>(nibbles + 8 * part), run);
}

// Bit i of `bits` belongs to weight i. The product moves four bits to bit 4 of a byte each.
TQ_INLINE uint2 fifth_bits(const device uchar* bits, uint run, uint part) {
  const uint eight = uint(read_at<ushort>(bits + 2 * run)) >> (8 * part);
  return (uint2(eight & 15u, eight >> 4 & 15u) * 0x02040810u) & 0x10101010u;
}

// d, nibbles
struct Q4_0 {
  TQ_BLOCK_LAYOUT(32, 18, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(nibbles_at<2>(block + 2, run, part), 8.0f);
  }
};

// d, m, nibbles
struct Q4_1 {
  TQ_BLOCK_LAYOUT(32, 20, 16, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), half_at(block + 2));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(nibbles_at<4>(block + 4, run, part), 0.0f);
  }
};

// d, fifth bits, nibbles
struct Q5_0 {
  TQ_BLOCK_LAYOUT(32, 22, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(nibbles_at<2>(block + 6, run, part) | fifth_bits(block + 2, run, part), 16.0f);
  }
};

// d, m, fifth bits, nibbles
struct Q5_1 {
  TQ_BLOCK_LAYOUT(32, 24, 16, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), half_at(block + 2));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(nibbles_at<4>(block + 8, run, part) | fifth_bits(block + 4, run, part), 0.0f);
  }
};

// d, signed bytes
struct Q8_0 {
  TQ_BLOCK_LAYOUT(32, 34, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return centred(eight_bytes<2>(block + 2 + 16 * run + 8 * part) ^ 0x80808080u, 128.0f);
  }
};

// d, nibbles
struct IQ4_NL {
  TQ_BLOCK_LAYOUT(32, 18, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    return float2(half_at(block), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    return iq4_codes(nibbles_at<2>(block + 2, run, part));
  }
};

// exponent, nibbles of fp4_e2m1. The codes are doubled, which keeps 2^(exponent - 128) finite.
struct MXFP4 {
  TQ_BLOCK_LAYOUT(32, 17, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint, uint) {
    const uint exponent = block[0];
    return float2(as_type<float>(exponent < 2 ? 0x200000u << exponent : (exponent - 1u) << 23),
                  0.0f);
  }
  static TQ_INLINE float4 doubled(uint nibbles) {
    return 32768.0f * interleaved_halves(minifloat_pair<2>(nibbles << 9 & 0x1e001e00u),
                                         minifloat_pair<2>(nibbles << 1 & 0x1e001e00u));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint, uint run, uint part) {
    const uint2 nibbles = nibbles_at<1>(block + 1, run, part);
    return {doubled(nibbles.x), doubled(nibbles.y)};
  }
};
