// The search for one group's scale and offset under an Objective, with another row in each lane.
//
// It is the search of formats/search.h with another measure of error: a trial rounds the weights
// with feedback, as the result will be rounded, and the least squares are taken over what is left
// after feedback. A constant and the levels pass through the same triangular system for that.
#pragma once

#include "cpu/quantize/kernels/fit.h"

namespace tq::TQ_ISA::quantize {

template <class Grid, int Size>
class WeightedGroup {
 public:
  // Columns [first, first + Size) of a block. Without `feeds_back`, a quicker and rougher search.
  WeightedGroup(Weights block, int first, bool feeds_back = true)
      : x_(block.values + first), stride_(block.objective->columns), later_(stride_ - first) {
    const Objective& objective = *block.objective;
    if (feeds_back && objective.feedback) feedback_ = objective.feedback + first * (stride_ + 1);
    float largest = 0;
    for (int i = 0; i < Size; ++i) {
      const float value = objective.importance[first + i];
      largest = value > largest ? value : largest;
    }
    for (int i = 0; i < Size; ++i) {
      importance_[i] = objective.importance[first + i] / largest;
      ones_[i] = 1;
    }
    for (int i = 0; i < Size; ++i) pass_on(ones_, i, Size);
  }

  Fit scored(Floats scale, Floats offset) const {
    Floats errors[Size], levels[Size];
    round_all(scale, offset, errors, levels);
    return {scale, offset, dot(errors, errors)};
  }

  // Twice as many starts as the plain search takes, and further out, since clipping a peak that
  // matters little is cheap.
  Fit fit_scale(Starts starts) const {
    const Floats peak = Search::peak_of<Size>(x_);
    Fit best = Search::no_fit();
    const Sweep sweeps[] = {starts.below, starts.above};
    for (const Sweep sweep : sweeps) {
      for (int i = 0; i < sweep.points * 5 / 2; ++i) {
        const Floats scale = peak / (sweep.first + sweep.spacing * 0.5f * float(i));
        best = Search::better(best, refit<false>({scale, Floats{}, Floats{}}, 0));
      }
    }
    return Search::better(best, refit<false>(best, 0));
  }

  Fit fit_affine(Starts starts, float high, float max_offset) const {
    const Search::Extremes extremes = Search::extremes_of<Size>(x_, max_offset);
    Fit best = Search::no_fit();
    for (int i = 0; i < Search::affine_starts(starts); ++i) {
      const Fit start = Search::affine_start(extremes, high, starts, i);
      best = Search::better(best, refit<true>(start, max_offset));
    }
    return Search::better(best, refit<true>(best, max_offset));
  }

  // Rounds for good: the weights become their errors, and the block's later ones take them up.
  void commit(Floats scale, Floats offset, Ints* codes) const {
    const Floats inverse = Search::inverse_or_zero(scale);
    for (int i = 0; i < Size; ++i) {
      const Floats shifted = x_[i] - offset;
      codes[i] = Grid::code(shifted * inverse);
      x_[i] = shifted - scale * Grid::nearest(shifted * inverse);
      pass_on(x_, i, later_);
    }
  }

 private:
  // One refit moves a scale by this share at most. A weight that matters little still counts.
  static constexpr float kMaxStep = 0.25f;

  template <class T>
  void pass_on(T* values, int i, int end) const {
    if (!feedback_) return;
    const T value = values[i];
    const float* shares = feedback_ + i * stride_;
    for (int j = i + 1; j < end; ++j) values[j] -= value * shares[j];
  }

  template <class A, class B>
  auto dot(const A* a, const B* b) const {
    decltype(a[0] * b[0]) even{}, odd{};
    for (int i = 0; i < Size; i += 2) {
      even += importance_[i] * a[i] * b[i];
      odd += importance_[i + 1] * a[i + 1] * b[i + 1];
    }
    return even + odd;
  }

  void round_all(Floats scale, Floats offset, Floats* errors, Floats* levels) const {
    const Floats inverse = Search::inverse_or_zero(scale);
    for (int i = 0; i < Size; ++i) errors[i] = x_[i] - offset;
    for (int i = 0; i < Size; ++i) {
      levels[i] = Grid::nearest(errors[i] * inverse);
      errors[i] -= scale * levels[i];
      pass_on(errors, i, Size);
    }
  }

  // Rounds as `from` does, and gives the best scale and offset for the levels so found.
  template <bool kHasOffset>
  Fit refit(Fit from, float max_offset) const {
    Floats errors[Size], levels[Size];
    round_all(from.scale, from.offset, errors, levels);
    for (int i = 0; i < Size; ++i) pass_on(levels, i, Size);
    Floats shift{};
    if constexpr (kHasOffset) {
      const float per_weight = 1 / dot(ones_, ones_);
      const Floats mean_level = dot(levels, ones_) * per_weight;
      Floats centred[Size];
      for (int i = 0; i < Size; ++i) centred[i] = levels[i] - mean_level * ones_[i];
      shift = dot(errors, ones_) * per_weight - mean_level * step(from.scale, errors, centred);
      shift = min(shift, max_offset - from.offset);
      for (int i = 0; i < Size; ++i) errors[i] -= shift * ones_[i];
    }
    const Floats slope = step(from.scale, errors, levels);
    for (int i = 0; i < Size; ++i) errors[i] -= slope * levels[i];
    return {from.scale + slope, from.offset + shift, dot(errors, errors)};
  }

  Floats step(Floats scale, const Floats* errors, const Floats* levels) const {
    const Floats slope = dot(errors, levels) * Search::inverse_or_zero(dot(levels, levels));
    return min(max(slope, abs(scale) * -kMaxStep), abs(scale) * kMaxStep);
  }

  Floats* x_;
  const float* feedback_ = nullptr;
  int stride_, later_;
  float importance_[Size], ones_[Size];
};

}  // namespace tq::TQ_ISA::quantize
