// The encoders of the formats with 32 weights a block and one scale.
#pragma once

#include "cpu/quantize/kernels/bytes.h"
#include "cpu/quantize/kernels/fit.h"
#include "formats/formats.h"

namespace tq::TQ_ISA::quantize {

// Writes the fields of one block a lane, from its weights x.
template <FormatId Id>
void encode(const Floats* x, ByteWriter out);

// weight = scale * level
template <class Grid>
struct ScaledBlock {
  Floats scale;
  Ints codes[32];

  ScaledBlock(const Floats* x, Sweep below, Sweep above)
      : scale(round_to_half(fit_scale<Grid, 32>(x, below, above).scale)) {
    write_codes<Grid, 32>(x, scale, Floats{}, codes);
  }
};

// weight = scale * level + offset
template <class Grid>
struct AffineBlock {
  Floats scale, offset;
  Ints codes[32];

  AffineBlock(const Floats* x, Sweep insets) {
    const Fit fit = fit_affine<Grid, 32>(x, insets, kHalfMax);
    scale = round_to_half(fit.scale);
    offset = round_to_half(fit.offset);
    write_codes<Grid, 32>(x, scale, offset, codes);
  }
};

template <>
inline void encode<FormatId::q4_0>(const Floats* x, ByteWriter out) {
  const ScaledBlock<IntegerGrid<-8, 7>> block(x, {-7.0f, -0.25f, 8}, {7.0f, 0.4f, 2});
  out.half(block.scale);
  out.fields<4, 16>(block.codes, 32);
}

template <>
inline void encode<FormatId::q5_0>(const Floats* x, ByteWriter out) {
  const ScaledBlock<IntegerGrid<-16, 15>> block(x, {-14.5f, -0.25f, 10}, {});
  out.half(block.scale);
  out.fields<1, 1>(block.codes, 32, 4);
  out.fields<4, 16>(block.codes, 32);
}

// Never -128, which some GGML kernels cannot negate.
template <>
inline void encode<FormatId::q8_0>(const Floats* x, ByteWriter out) {
  const ScaledBlock<IntegerGrid<-127, 127>> block(x, {}, {127.0f, -0.7f, 6});
  out.half(block.scale);
  for (const Ints& code : block.codes) out.byte(code - 127);
}

template <>
inline void encode<FormatId::q4_1>(const Floats* x, ByteWriter out) {
  const AffineBlock<IntegerGrid<0, 15>> block(x, {-0.35f, 0.35f, 3});
  out.half(block.scale);
  out.half(block.offset);
  out.fields<4, 16>(block.codes, 32);
}

template <>
inline void encode<FormatId::q5_1>(const Floats* x, ByteWriter out) {
  const AffineBlock<IntegerGrid<0, 31>> block(x, {-0.35f, 0.35f, 3});
  out.half(block.scale);
  out.half(block.offset);
  out.fields<1, 1>(block.codes, 32, 4);
  out.fields<4, 16>(block.codes, 32);
}

inline constexpr Sweep kIq4Below{-103.0f, -6.0f, 8}, kIq4Above{95.0f, 6.0f, 7};

template <>
inline void encode<FormatId::iq4_nl>(const Floats* x, ByteWriter out) {
  const ScaledBlock<Iq4Grid> block(x, kIq4Below, kIq4Above);
  out.half(block.scale);
  out.fields<4, 16>(block.codes, 32);
}

// The scale is 2^(exponent - 127). The MX specification's exponent puts the largest weight in
// [4, 8), where above 6 it is clipped; the next one up is taken when it has the smaller error.
template <>
inline void encode<FormatId::mxfp4>(const Floats* x, ByteWriter out) {
  constexpr int kMaxExponent = 252;  // 6 * 2^(253 - 127) is no FP32 number
  Ints exponent = (bits_of(abs(peak_of(x, 32))) >> 23) - 2;
  exponent = exponent < 0 ? Ints{} : exponent;
  const Floats inverse = from_bits((2 * 127 - exponent) << 23);
  Floats scaled[32];
  for (int i = 0; i < 32; ++i) scaled[i] = x[i] * inverse;
  const Ints doubled = (squared_error<E2m1Grid, 32>(scaled, splat(2), Floats{}) <
                        squared_error<E2m1Grid, 32>(scaled, splat(1), Floats{})) &
                       (exponent < kMaxExponent);
  Ints codes[32];
  write_codes<E2m1Grid, 32>(scaled, doubled ? splat(2) : splat(1), Floats{}, codes);
  out.byte(exponent + (doubled & 1));
  out.fields<4, 16>(codes, 32);
}

}  // namespace tq::TQ_ISA::quantize
