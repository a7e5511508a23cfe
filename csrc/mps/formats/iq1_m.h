// iq1_m: | 32 indices: low bytes | 32 of (their high 3 bits | a sign) |
//        | 4 of (4 group scales: 3 bits each | a nibble of the FP16 scale) |
#pragma once

#include "formats/common/codebook.h"

struct IQ1_M {
  TQ_GGML_LAYOUT(iq1_m, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    const uint2 words = eight_bytes<4>(block + 48);
    const uint2 bytes = (words >> 12u & 0x0fu) | (words >> 24u & 0xf0u);
    const uint fields = read_at<ushort>(block + 48 + unit / 2 * 2);
    return odd_scaling(widen_half(ushort(bytes.x | bytes.y << 8)) / 8.0f,
                       fields >> (6 * (unit % 2) + 3 * run) & 7u);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    const uint piece = 4 * unit + 2 * run + part;
    const uint nibble = nibble_at(block + 32, piece);
    return one_bit_levels(tq::kIq1SCodebook[block[piece] | (nibble & 7u) << 8], nibble >> 3);
  }
};
