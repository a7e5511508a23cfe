// mxfp4: | exponent: 1 byte | 32 nibbles, each an E2M1 float |
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

struct mxfp4 {
  static constexpr FormatId kId = FormatId::mxfp4;
  static constexpr Scheme kScheme{.magnitude = 12, .offset = 12};
  static constexpr Fields kFields[] = {{1, 1}, {4, 4}};

  // Twice each E2M1 value, plus the offset.
  static constexpr int8_t kCodes[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

  // 2^(exponent - 128), which is subnormal for the first two exponents.
  static TQ_INLINE F32 scale(Block b) {
    const I32 exponent = I32(b.u8(0));
    return F32(max((exponent - 1) << 23, (exponent + 1) << 21));
  }
  static TQ_INLINE U32 codes(Block b, unsigned step) { return look_up(kCodes, b.nibbles(1, step)); }
};

}  // namespace tq::TQ_ISA
