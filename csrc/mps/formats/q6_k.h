// q6_k: nibbles, high bits, signed scales, d
#pragma once

#include "formats/common/blocks256.h"

struct Q6_K {
  TQ_GGML_LAYOUT(q6_k, 64, false);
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
