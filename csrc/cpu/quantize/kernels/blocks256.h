// The scales and codes of a block of 256 weights, for the encoder of a format F. Each group has
// for its scale a small integer multiple of the block's FP16 unit.
//
// Every group is first fitted freely, and the largest scale sets the unit. Rounding a group's
// scale to a multiple can throw it out of the dip that the fit found, so the multiples around it
// are compared by their true error.
#pragma once

#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA::quantize {

// The FP16 unit of which the largest of `values` is the multiple `extreme`. Small weights have
// a subnormal unit with few bits, which is rounded up, lest the largest values be clipped.
template <int Count>
Floats unit_for(const Floats (&values)[Count], float extreme) {
  const Floats unit = Search::peak_of<Count>(values) / extreme;
  return round_to_half(with_sign_of(abs(unit) + 0.45f * kHalfMinSubnormal, unit));
}

// weight = unit * multiple * level, with the multiples in `Multiples`, a grid.
template <class F, class Multiples>
struct ScaledGroups {
  using Grid = GridOf<F>;
  static constexpr int kGroup = F::kScheme.group, kGroups = 256 / kGroup;
  Floats unit;
  Ints multiples[kGroups];  // as codes of Multiples
  Ints codes[256];

  explicit ScaledGroups(Weights x) { x.objective ? fit_weighted(x) : fit_plain(x.values); }

 private:
  void fit_weighted(Weights x);
  void fit_plain(const Floats* x) {
    Floats scales[kGroups];
    for (int g = 0; g < kGroups; ++g) {
      scales[g] = fit_scale<F, kGroup>(x + g * kGroup).scale;
    }
    unit = unit_for(scales, Multiples::kLow);
    for (int g = 0; g < kGroups; ++g) {
      const Floats* group = x + g * kGroup;
      const Floats ideal = scales[g] * Search::inverse_or_zero(unit);
      Fit best = Search::no_fit();  // in units
      for (int step = -1; step <= 1; ++step) {
        const Floats multiple = Multiples::nearest(ideal + splat(step));
        const Floats error = squared_error<Grid, kGroup>(group, unit * multiple, Floats{});
        best = Search::better(best, {multiple, Floats{}, error});
      }
      multiples[g] = Multiples::code(best.scale);
      write_codes<Grid, kGroup>(group, unit * best.scale, Floats{}, codes + g * kGroup);
    }
  }
};

// weight = unit * multiple * level - min_unit * min_multiple
template <class F, class Multiples>
struct AffineGroups {
  using Grid = GridOf<F>;
  static constexpr int kGroup = F::kScheme.group, kGroups = 256 / kGroup;
  Floats unit, min_unit;
  Ints multiples[kGroups], min_multiples[kGroups];
  Ints codes[256];

  explicit AffineGroups(Weights x) { x.objective ? fit_weighted(x) : fit_plain(x.values); }

 private:
  void fit_weighted(Weights x);
  void fit_plain(const Floats* x) {
    Floats scales[kGroups], mins[kGroups];
    for (int g = 0; g < kGroups; ++g) {
      const Fit fit = fit_affine<F, kGroup>(x + g * kGroup, 0.0f);
      scales[g] = fit.scale;
      mins[g] = -fit.offset;
    }
    unit = unit_for(scales, Multiples::kHigh);
    min_unit = unit_for(mins, Multiples::kHigh);
    for (int g = 0; g < kGroups; ++g) {
      const Fit best = best_multiples(x + g * kGroup, scales[g], mins[g]);
      multiples[g] = to_ints(best.scale);
      min_multiples[g] = to_ints(best.offset);
      write_codes<Grid, kGroup>(x + g * kGroup, unit * best.scale, -min_unit * best.offset,
                                codes + g * kGroup);
    }
  }

  // For each of three scales, tries the two minimums that best keep the grid's middle in place.
  Fit best_multiples(const Floats* group, Floats scale, Floats minimum) const {
    Fit best = Search::no_fit();  // in units
    for (int step = -1; step <= 1; ++step) {
      const Floats multiple =
          Multiples::nearest(scale * Search::inverse_or_zero(unit) + splat(step));
      const Floats centred = minimum + (unit * multiple - scale) * (Grid::kHigh / 2);
      for (int side = -1; side <= 1; side += 2) {
        const Floats min_multiple =
            Multiples::nearest(centred * Search::inverse_or_zero(min_unit) + 0.5f * side);
        const Floats error =
            squared_error<Grid, kGroup>(group, unit * multiple, -min_unit * min_multiple);
        best = Search::better(best, {multiple, min_multiple, error});
      }
    }
    return best;
  }
};

}  // namespace tq::TQ_ISA::quantize
