// nvfp4: | 4 group scales: E4M3 | 4 groups of 16 nibbles, each an E2M1 float |
#pragma once

#include "formats/common/e2m1.h"

struct NVFP4 {
  TQ_GGML_LAYOUT(nvfp4, 16, false);
  static TQ_INLINE float2 scaling(const device uchar* block, uint unit, uint run) {
    // As FP16 it is 2^-8 of its value, and the codes are doubled.
    const uint byte = block[2 * unit + run];
    return float2(byte == 0x7fu ? 0.0f : 128.0f * widen_half(ushort((byte & 0x7fu) << 7)), 0.0f);
  }
  static TQ_INLINE Piece codes(const device uchar* block, uint unit, uint run, uint part) {
    return doubled_e2m1(byte_fields<4>(eight_bytes<4>(block + 4 + 16 * unit + 8 * run), part));
  }
};
