// mxfp4: | exponent: 1 byte | 32 nibbles, each an E2M1 float |
#pragma once

#include "cpu/formats/common/block.h"
#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA {

struct mxfp4 : Described<FormatId::mxfp4> {
  static constexpr Scheme kScheme{.magnitude = 12, .offset = 12};
  static constexpr Fields kFields[] = {{1, 1}, {4, 4}};

  static constexpr ByteTable kCodes =
      table_of([](int i) { return kTwiceE2m1[i] + kScheme.offset; });

  // 2^(exponent - 128), which is subnormal for the first two exponents.
  static TQ_INLINE F32 scale(Block b) {
    const I32 exponent = I32(b.u8(0));
    return F32(max((exponent - 1) << 23, (exponent + 1) << 21));
  }
  static TQ_INLINE U32 codes(Block b, unsigned step) {
    return look_up(kCodes.bytes, b.nibbles(1, step));
  }
};

namespace quantize {

// The elements: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign in bit 3 of the code.
struct E2m1Grid {
  static Floats magnitude(Floats v) {
    const Floats a = min(abs(v), splat(6));
    return a < 2.0f ? round(a * 2.0f) * 0.5f : a < 4.0f ? round(a) : round(a * 0.5f) * 2.0f;
  }

  static Floats nearest(Floats v) { return with_sign_of(magnitude(v), v); }

  static Ints code(Floats v) {
    const Floats a = magnitude(v);
    return to_ints(min(min(a * 2.0f, a + 2.0f), a * 0.5f + 4.0f)) | ((v < -0.25f) & 8);
  }
};

// The scale is 2^(exponent - 127). The MX specification's exponent puts the largest weight in
// [4, 8), where above 6 it is clipped; the next one up is taken when it has the smaller error.
template <>
inline void encode<FormatId::mxfp4>(Weights x, ByteWriter out) {
  constexpr int kMaxExponent = 252;  // 6 * 2^(253 - 127) is no FP32 number
  Ints exponent = (bits_of(abs(Search::peak_of<32>(x.values))) >> 23) - 2;
  exponent = exponent < 0 ? Ints{} : exponent;
  const Floats inverse = from_bits((2 * 127 - exponent) << 23);
  Floats scaled[32];
  for (int i = 0; i < 32; ++i) scaled[i] = x.values[i] * inverse;
  Ints codes[32];
  if (x.objective) {
    const Floats scale = fit_power_of_two<E2m1Grid>({scaled, x.objective}, exponent > 0,
                                                    exponent < kMaxExponent, codes);
    for (int i = 0; i < 32; ++i) x.values[i] = scaled[i] / inverse;
    out.byte(exponent + (bits_of(scale) >> 23) - 127);
    return out.fields<4, 16>(codes, 32);
  }
  const Ints doubled = (squared_error<E2m1Grid, 32>(scaled, splat(2), Floats{}) <
                        squared_error<E2m1Grid, 32>(scaled, splat(1), Floats{})) &
                       (exponent < kMaxExponent);
  write_codes<E2m1Grid, 32>(scaled, doubled ? splat(2) : splat(1), Floats{}, codes);
  out.byte(exponent + (doubled & 1));
  out.fields<4, 16>(codes, 32);
}

}  // namespace quantize
}  // namespace tq::TQ_ISA
