// GGML's formats with 256 weights a block; torchqkern/reference/ggml.py spells out their fields.
#pragma once

#include "formats/format.h"

// With runs 32 apart: which 32 weights of the block hold a run, and where in them a piece begins.
TQ_INLINE uint group_of(uint unit, uint run) { return (unit & 6u) + run; }
TQ_INLINE uint place_in_group(uint unit, uint part) { return 16 * (unit & 1u) + 8 * part; }

// Each 32 bytes hold two bits of four groups.
template <uint kAlignment>
TQ_INLINE uint2 two_bits(const device uchar* bytes, uint unit, uint run, uint part) {
  const device uchar* piece = bytes + 32 * (unit / 4) + place_in_group(unit, part);
  return byte_fields<2>(eight_bytes<kAlignment>(piece), (unit & 2u) + run);
}

// 32 bytes hold one bit of all eight groups.
template <uint kAlignment>
TQ_INLINE uint2 one_bit(const device uchar* bytes, uint unit, uint run, uint part) {
  return byte_fields<1>(eight_bytes<kAlignment>(bytes + place_in_group(unit, part)),
                        group_of(unit, run));
}

// For d, dmin and twelve bytes of 6-bit scales and minimums. Those of a unit's two runs are
// adjacent, so they are assembled together.
TQ_INLINE float2 six_bit_scaling(const device uchar* block, uint unit, uint run) {
  const device uchar* pair = block + 4 + (unit & 2u);
  const uint2 first = uint2(uint(read_at<ushort>(pair)), uint(read_at<ushort>(pair + 4)));
  const uint nibbles = read_at<ushort>(pair + 8);
  const uint2 last = (uint2(nibbles, nibbles >> 4) & 0x0f0fu) | ((first >> 2u) & 0x3030u);
  const float2 sixes = float2(((unit < 4 ? first : last) >> (8 * run)) & 63u);
  return float2(half_at(block), -half_at(block + 2)) * sixes;
}

// 16 nibbles of scale and of minimum, codes, d, dmin
struct Q2_K {
  TQ_BLOCK_LAYOUT(256, 84, 32, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    const uint both = block[2 * group_of(unit, run) + unit % 2];
    return float2(half_at(block + 80) * float(both & 15u), -half_at(block + 82) * float(both >> 4));
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return centred(two_bits<4>(block + 16, unit, run, part), 0.0f);
  }
};

// high bits, low bits, the scales' low nibbles and high bits, d
struct Q3_K {
  TQ_BLOCK_LAYOUT(256, 110, 32, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    const uint index = 2 * group_of(unit, run) + unit % 2;
    const uint low = uint(block[96 + index % 8]) >> (index / 8 * 4) & 15u;
    const uint high = uint(block[104 + index % 4]) >> (index / 4 * 2) & 3u;
    return float2(half_at(block + 108) * (float(low | high << 4) - 32.0f), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint2 high = one_bit<2>(block, unit, run, part);
    return centred(two_bits<2>(block + 32, unit, run, part) | (high << 2u), 4.0f);
  }
};

// d, dmin, scales and minimums, nibbles
struct Q4_K {
  TQ_BLOCK_LAYOUT(256, 144, 32, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    return six_bit_scaling(block, unit, run);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return centred(byte_fields<4>(eight_bytes<4>(block + 16 + 16 * unit + 8 * part), run), 0.0f);
  }
};

// d, dmin, scales and minimums, high bits, nibbles
struct Q5_K {
  TQ_BLOCK_LAYOUT(256, 176, 32, true);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    return six_bit_scaling(block, unit, run);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint2 low = byte_fields<4>(eight_bytes<4>(block + 48 + 16 * unit + 8 * part), run);
    return centred(low | (one_bit<4>(block + 16, unit, run, part) << 4u), 0.0f);
  }
};

// nibbles, high bits, signed scales, d
struct Q6_K {
  TQ_BLOCK_LAYOUT(256, 210, 64, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    const float scale =
        float(uint(block[192 + unit / 4 * 8 + unit % 4 + 4 * run]) ^ 0x80u) - 128.0f;
    return float2(half_at(block + 208) * scale, 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint2 low = byte_fields<4>(eight_bytes<2>(block + 16 * unit + 8 * part), run);
    const uint2 high = eight_bytes<2>(block + 128 + 32 * (unit / 4) + place_in_group(unit, part));
    return centred(low | (byte_fields<2>(high, unit / 2 % 2 + 2 * run) << 4u), 32.0f);
  }
};

// d, the scales' high bits and low nibbles, nibbles
struct IQ4_XS {
  TQ_BLOCK_LAYOUT(256, 136, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint) {
    const uint high = uint(read_at<ushort>(block + 2)) >> (2 * unit) & 3u;
    const uint low = read_at<uint>(block + 4) >> (4 * unit) & 15u;
    return float2(half_at(block) * (float(low | high << 4) - 32.0f), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return iq4_codes(byte_fields<4>(eight_bytes<4>(block + 8 + 16 * unit + 8 * part), run));
  }
};
