// The scale and codes of a block of 32 weights, for the encoder of a format F.
#pragma once

#include "cpu/quantize/kernels/bytes.h"
#include "cpu/quantize/kernels/fit.h"
#include "formats/formats.h"

namespace tq::TQ_ISA::quantize {

// Writes the fields of one block a lane, from its weights x. It is in the format's file.
template <FormatId Id>
void encode(Weights x, ByteWriter out);

// weight = scale * level
template <class F>
struct ScaledBlock {
  Floats scale;
  Ints codes[32];

  explicit ScaledBlock(Weights x) { x.objective ? fit_weighted(x) : fit_plain(x.values); }

 private:
  void fit_weighted(Weights x);
  void fit_plain(const Floats* x) {
    scale = round_to_half(fit_scale<F, 32>(x).scale);
    write_codes<GridOf<F>, 32>(x, scale, Floats{}, codes);
  }
};

// weight = scale * level + offset
template <class F>
struct AffineBlock {
  Floats scale, offset;
  Ints codes[32];

  explicit AffineBlock(Weights x) { x.objective ? fit_weighted(x) : fit_plain(x.values); }

 private:
  void fit_weighted(Weights x);
  void fit_plain(const Floats* x) {
    const Fit fit = fit_affine<F, 32>(x, kHalfMax);
    scale = round_to_half(fit.scale);
    offset = round_to_half(fit.offset);
    write_codes<GridOf<F>, 32>(x, scale, offset, codes);
  }
};

// The scale, of 1/2, 1 and 2, that best meets the objective of x.
template <class Grid>
Floats fit_power_of_two(Weights x, Ints may_halve, Ints may_double, Ints (&codes)[32]);

}  // namespace tq::TQ_ISA::quantize
