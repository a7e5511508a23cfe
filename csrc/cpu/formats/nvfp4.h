// nvfp4: | 4 group scales: E4M3 | 4 groups of 16 nibbles, each an E2M1 float |
#pragma once

#include "cpu/formats/mxfp4.h"

namespace tq::TQ_ISA {

struct nvfp4 : Described<FormatId::nvfp4> {
  static constexpr Scheme kScheme{
      .block = kBlock, .group = 16, .magnitude = 12, .offset = 12, .has_float_groups = true};
  static constexpr Fields kFields[] = {{4, 9}};

  static TQ_INLINE F32 scale(Block) { return splat(0.5f); }  // the codes are doubled
  static TQ_INLINE U32 group_scales(Block b, int) {
    const U32 four = b.word(0);
    return four & in_each_byte(0x7f) & ~U32(U8(four) == 0x7f);
  }
  // Taken as normal, a subnormal number comes out half-way between its value and 2^-6.
  static TQ_INLINE F32 group_scale(U32 four, int index) {
    const F32 normal = F32(((four >> 8 * index & 0xff) << 20) + ((127 - 7) << 23));
    return min(normal, fma(normal, splat(2), splat(-0x1p-6f)));
  }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return look_up(mxfp4::kCodes.bytes,
                   b.bits({4 + step / 4 * 8 + step % 2 * 4, step / 2 % 2 * 4, 4}));
  }
};

}  // namespace tq::TQ_ISA
