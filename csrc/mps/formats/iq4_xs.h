// iq4_xs: d, the scales' high bits and low nibbles, nibbles
#pragma once

#include "formats/common/iq4.h"

struct IQ4_XS {
  TQ_GGML_LAYOUT(iq4_xs, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint) {
    const uint high = uint(read_at<ushort>(block + 2)) >> (2 * unit) & 3u;
    const uint low = read_at<uint>(block + 4) >> (4 * unit) & 15u;
    return float2(half_at(block) * (float(low | high << 4) - 32.0f), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return iq4_codes(byte_fields<4>(eight_bytes<4>(block + 8 + 16 * unit + 8 * part), run));
  }
};
