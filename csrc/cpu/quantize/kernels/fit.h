// The search for the scale, and the offset where a format has one, of one group of weights.
//
// The squared error is a rough function of the scale, with a dip wherever many weights fall near
// levels. So a fit starts from several scales; for each it rounds the weights, and solves for the
// scale that is best for those levels by least squares. It regresses the rounding residuals, not
// the weights, which keeps the errors accurate in FP32 even on a grid of 255 levels.
#pragma once

#include "cpu/quantize/kernels/grids.h"

namespace tq::TQ_ISA::quantize {

// weight ~ scale * level + offset
struct Fit {
  Floats scale{};
  Floats offset{};
  Floats error = splat(kInfinity);

  void keep_better(const Fit& other) {
    const Ints better = other.error < error;
    scale = better ? other.scale : scale;
    offset = better ? other.offset : offset;
    error = better ? other.error : error;
  }
};

// `count` evenly spaced numbers.
struct Sweep {
  float first = 0, step = 0;
  int count = 0;

  constexpr float operator[](int i) const { return first + step * i; }
};

// The squared error of `Size` weights, each at its nearest level.
template <class Grid, int Size>
Floats squared_error(const Floats* x, Floats scale, Floats offset) {
  const Floats inverse = inverse_or_zero(scale);
  Floats sum{};
  for (int i = 0; i < Size; ++i) {
    const Floats shifted = x[i] - offset;
    const Floats miss = shifted - scale * Grid::nearest(shifted * inverse);
    sum += miss * miss;
  }
  return sum;
}

template <class Grid, int Size>
void write_codes(const Floats* x, Floats scale, Floats offset, Ints* codes) {
  const Floats inverse = inverse_or_zero(scale);
  for (int i = 0; i < Size; ++i) codes[i] = Grid::code((x[i] - offset) * inverse);
}

// Rounds at `scale`, and gives the best scale for the levels q so found. r is the residual.
template <class Grid, int Size>
Fit refit_scale(const Floats* x, Floats scale) {
  const Floats inverse = inverse_or_zero(scale);
  Floats qq{}, rq{}, rr{};
  for (int i = 0; i < Size; ++i) {
    const Floats v = x[i] * inverse, q = Grid::nearest(v), r = v - q;
    qq += q * q;
    rq += r * q;
    rr += r * r;
  }
  const Floats slope = rq * inverse_or_zero(qq);
  return {scale + scale * slope, Floats{}, (rr - slope * rq) * scale * scale};
}

// Starts from the scales that put the largest weight at each value of the sweeps, in levels. Most
// grids reach further below zero than above, so a scale of either sign is worth trying.
template <class Grid, int Size>
Fit fit_scale(const Floats* x, Sweep below, Sweep above) {
  const Floats peak = peak_of(x, Size);
  Fit best;
  for (int i = 0; i < below.count + above.count; ++i) {
    const float level = i < below.count ? below[i] : above[i - below.count];
    best.keep_better(refit_scale<Grid, Size>(x, peak / level));
  }
  return best;
}

// As refit_scale, for both scale and offset. The offset stays at or below `max_offset`.
template <class Grid, int Size>
Fit refit_affine(const Floats* x, Floats scale, Floats offset, float max_offset) {
  const Floats inverse = inverse_or_zero(scale);
  Floats q1{}, r1{}, qq{}, rq{}, rr{};
  for (int i = 0; i < Size; ++i) {
    const Floats v = (x[i] - offset) * inverse, q = Grid::nearest(v), r = v - q;
    q1 += q;
    r1 += r;
    qq += q * q;
    rq += r * q;
    rr += r * r;
  }
  // r ~ slope * q + shift. With all levels equal the determinant is 0, and the offset stays.
  constexpr float n = Size;
  const Floats free_shift = (qq * r1 - q1 * rq) * inverse_or_zero(n * qq - q1 * q1);
  const Floats shift = min(free_shift, (max_offset - offset) * inverse);
  const Floats slope = (rq - shift * q1) * inverse_or_zero(qq);
  const Floats left = rr - slope * (rq - shift * q1) - shift * (2.0f * r1 - n * shift);
  return {scale + scale * slope, offset + scale * shift, left * scale * scale};
}

// Starts from the grids whose two ends lie inside the smallest and the largest weight by each
// pair of values of `insets`, in levels, and then refines the best.
template <class Grid, int Size>
Fit fit_affine(const Floats* x, Sweep insets, float max_offset) {
  Floats low = splat(max_offset), high = x[0];
  for (int i = 0; i < Size; ++i) {
    low = min(low, x[i]);
    high = max(high, x[i]);
  }
  Fit best;
  for (int i = 0; i < insets.count; ++i) {
    for (int j = 0; j < insets.count; ++j) {
      const Floats scale = (high - low) / (Grid::kHigh + insets[i] + insets[j]);
      best.keep_better(refit_affine<Grid, Size>(x, scale, low + scale * insets[i], max_offset));
    }
  }
  best.keep_better(refit_affine<Grid, Size>(x, best.scale, best.offset, max_offset));
  return best;
}

}  // namespace tq::TQ_ISA::quantize
