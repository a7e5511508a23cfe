// The search of formats/search.h for one group of weights a lane, which tries its starts in turn.
#pragma once

#include "cpu/quantize/kernels/grids.h"
#include "cpu/quantize/objective.h"

namespace tq::TQ_ISA::quantize {

using Fit = Search::Fit;

// One block a lane. Without an objective every error counts the same. With one, the encoders of
// weighted.h take over, and leave the errors in `values`.
struct Weights {
  Floats* values;
  const Objective* objective;
};

// The squared error of `Size` weights, each at its nearest level.
template <class Grid, int Size>
Floats squared_error(const Floats* x, Floats scale, Floats offset) {
  const Floats inverse = Search::inverse_or_zero(scale);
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
  const Floats inverse = Search::inverse_or_zero(scale);
  for (int i = 0; i < Size; ++i) codes[i] = Grid::code((x[i] - offset) * inverse);
}

template <class F, int Size>
Fit fit_scale(const Floats* x) {
  constexpr Starts starts = F::starts();
  const Floats peak = Search::peak_of<Size>(x);
  Fit best = Search::no_fit();
  for (int i = 0; i < Search::scale_starts(starts); ++i) {
    best = Search::better(best, Search::try_scale<Size>(GridOf<F>{}, x, peak, starts, i));
  }
  return best;
}

// Refines the best start once more.
template <class F, int Size>
Fit fit_affine(const Floats* x, float max_offset) {
  constexpr Starts starts = F::starts();
  const Search::Extremes extremes = Search::extremes_of<Size>(x, max_offset);
  Fit best = Search::no_fit();
  for (int i = 0; i < Search::affine_starts(starts); ++i) {
    const Fit start = Search::affine_start(extremes, F::kHigh, starts, i);
    best = Search::better(best, Search::refit_affine<Size>(GridOf<F>{}, x, start, max_offset));
  }
  return Search::better(best, Search::refit_affine<Size>(GridOf<F>{}, x, best, max_offset));
}

}  // namespace tq::TQ_ISA::quantize
