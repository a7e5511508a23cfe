// Each kind of block under an Objective. Only encode_blocks.cpp includes this.
//
// A block of 256 takes its unit from a first fit of all its groups. Each group is fitted again in
// its turn, since the errors of those before it have moved its weights.
#pragma once

#include "cpu/quantize/kernels/blocks256.h"
#include "cpu/quantize/kernels/weighted_group.h"

namespace tq::TQ_ISA::quantize {

// A call at run time would be one function, shared by all instruction sets.
template <class F>
inline constexpr Starts kStartsOf = F::starts();

// From the order of rounding to that of the stored block, for one value to `Run` columns.
template <int Run, int Count>
void store_in_order(Ints (&values)[Count], Weights x) {
  const int64_t* order = x.objective->order;
  if (!order) return;
  Ints rounded[Count];
  for (int i = 0; i < Count; ++i) rounded[i] = values[i];
  for (int i = 0; i < Count; ++i) values[order[i * Run] / Run] = rounded[i];
}

template <class F>
void ScaledBlock<F>::fit_weighted(Weights x) {
  const WeightedGroup<GridOf<F>, 32> group(x, 0);
  scale = round_to_half(group.fit_scale(kStartsOf<F>).scale);
  group.commit(scale, Floats{}, codes);
  store_in_order<1>(codes, x);
}

template <class F>
void AffineBlock<F>::fit_weighted(Weights x) {
  const WeightedGroup<GridOf<F>, 32> group(x, 0);
  const Fit fit = group.fit_affine(kStartsOf<F>, F::kHigh, kHalfMax);
  scale = round_to_half(fit.scale);
  offset = round_to_half(fit.offset);
  group.commit(scale, offset, codes);
  store_in_order<1>(codes, x);
}

template <class Grid>
Floats fit_power_of_two(Weights x, Ints may_halve, Ints may_double, Ints (&codes)[32]) {
  const WeightedGroup<Grid, 32> group(x, 0);
  Fit best = group.scored(splat(1), Floats{});
  best = Search::better(best, group.scored(may_halve ? splat(0.5f) : splat(1), Floats{}));
  best = Search::better(best, group.scored(may_double ? splat(2) : splat(1), Floats{}));
  group.commit(best.scale, Floats{}, codes);
  store_in_order<1>(codes, x);
  return best.scale;
}

template <class F, class Multiples>
void ScaledGroups<F, Multiples>::fit_weighted(Weights x) {
  using Group = WeightedGroup<Grid, kGroup>;
  Floats scales[kGroups];
  for (int g = 0; g < kGroups; ++g) {
    scales[g] = Group(x, g * kGroup, false).fit_scale(kStartsOf<F>).scale;
  }
  unit = unit_for(scales, Multiples::kLow);
  const Floats per_unit = Search::inverse_or_zero(unit);
  for (int g = 0; g < kGroups; ++g) {
    const Group group(x, g * kGroup);
    const Floats again = x.objective->feedback ? group.fit_scale(kStartsOf<F>).scale : scales[g];
    const Floats ideals[] = {again * per_unit, scales[g] * per_unit};
    Fit best = Search::no_fit();  // in units
    for (const Floats ideal : ideals) {
      for (int step = -2; step <= 2; ++step) {
        const Floats multiple = Multiples::nearest(ideal + splat(step));
        const Floats error = group.scored(unit * multiple, Floats{}).error;
        best = Search::better(best, {multiple, Floats{}, error});
      }
    }
    multiples[g] = Multiples::code(best.scale);
    group.commit(unit * best.scale, Floats{}, codes + g * kGroup);
  }
  store_in_order<1>(codes, x);
  store_in_order<kGroup>(multiples, x);
}

template <class F, class Multiples>
void AffineGroups<F, Multiples>::fit_weighted(Weights x) {
  using Group = WeightedGroup<Grid, kGroup>;
  Floats scales[kGroups], mins[kGroups];
  for (int g = 0; g < kGroups; ++g) {
    const Fit fit = Group(x, g * kGroup, false).fit_affine(kStartsOf<F>, F::kHigh, 0.0f);
    scales[g] = fit.scale;
    mins[g] = -fit.offset;
  }
  unit = unit_for(scales, Multiples::kHigh);
  min_unit = unit_for(mins, Multiples::kHigh);
  for (int g = 0; g < kGroups; ++g) {
    const Group group(x, g * kGroup);
    const Fit fit = x.objective->feedback ? group.fit_affine(kStartsOf<F>, F::kHigh, 0.0f)
                                          : Fit{scales[g], -mins[g], Floats{}};
    Fit best = Search::no_fit();  // in units
    for (int step = -2; step <= 2; ++step) {
      const Floats multiple =
          Multiples::nearest(fit.scale * Search::inverse_or_zero(unit) + splat(step));
      const Floats centred = (unit * multiple - fit.scale) * (Grid::kHigh / 2) - fit.offset;
      for (int side = -1; side <= 1; ++side) {
        const Floats min_multiple =
            Multiples::nearest(centred * Search::inverse_or_zero(min_unit) + splat(side));
        const Floats error = group.scored(unit * multiple, -min_unit * min_multiple).error;
        best = Search::better(best, {multiple, min_multiple, error});
      }
    }
    multiples[g] = to_ints(best.scale);
    min_multiples[g] = to_ints(best.offset);
    group.commit(unit * best.scale, -min_unit * best.offset, codes + g * kGroup);
  }
  store_in_order<1>(codes, x);
  store_in_order<kGroup>(multiples, x);
  store_in_order<kGroup>(min_multiples, x);
}

}  // namespace tq::TQ_ISA::quantize
