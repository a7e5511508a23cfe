// The search for the scale, and the offset where a format has one, of one group of numbers.
//
// The squared error is a rough function of the scale, with a dip wherever many numbers fall near
// levels. So a search starts from several scales; for each it rounds the numbers, and solves for
// the scale that is best for those levels by least squares. It regresses the rounding residuals,
// not the numbers, which keeps the errors accurate in FP32 even on a grid of 255 levels.
//
// The CPU tries the starts in turn, with another group in each lane of a vector. A GPU gives each
// start to another lane. Each brings its own numbers N, with Float, Int, splat, abs, min, max, and
// one_if(a comparison); and a Grid, with `nearest`, the level nearest to a number.
//
// This is Metal too: so it is C++14, and names no pointer or reference, which needs an address
// space.
#pragma once

#include "formats/starts.h"

#if defined(__CUDACC__)
#define TQ_SEARCH_STEP __device__ static
#define TQ_SEARCH_UNROLL _Pragma("unroll")
#elif defined(__METAL_VERSION__)
#define TQ_SEARCH_STEP static TQ_INLINE
#define TQ_SEARCH_UNROLL TQ_UNROLL
#else
#define TQ_SEARCH_STEP static
#define TQ_SEARCH_UNROLL
#endif

namespace tq {

// `x` is an array of kSize numbers.
template <typename N>
struct Search {
  typedef typename N::Float Float;

  // number ~ scale * level + offset
  struct Fit {
    Float scale, offset, error;
  };

  struct Extremes {
    Float low, high;
  };

  TQ_SEARCH_STEP Fit no_fit() { return {N::splat(0), N::splat(0), N::splat(__builtin_inff())}; }

  // Of equals, the first.
  TQ_SEARCH_STEP Fit better(Fit first, Fit second) {
    const auto wins = second.error < first.error;
    return {wins ? second.scale : first.scale, wins ? second.offset : first.offset,
            wins ? second.error : first.error};
  }

  // 1 / v, or 0 for a v that is far below every FP16 scale: at most 2^-40.
  TQ_SEARCH_STEP Float inverse_or_zero(Float v) {
    return N::abs(v) > 9.094947e-13f ? 1.0f / v : N::splat(0);
  }

  // ---- Without an offset

  // The first of the numbers with the largest magnitude, with its sign.
  template <int kSize, typename Numbers>
  TQ_SEARCH_STEP Float peak_of(Numbers x) {
    Float peak = N::splat(0);
    TQ_SEARCH_UNROLL for (int i = 0; i < kSize; ++i) peak =
        N::abs(x[i]) > N::abs(peak) ? x[i] : peak;
    return peak;
  }

  TQ_SEARCH_STEP int scale_starts(Starts starts) {
    return starts.below.points + starts.above.points;
  }

  // Rounds with the peak at the level of this start, and gives the best scale for the levels q so
  // found; r is the residual. Most grids reach further below zero than above, so a scale of either
  // sign is worth trying.
  template <int kSize, typename Grid, typename Numbers>
  TQ_SEARCH_STEP Fit try_scale(Grid grid, Numbers x, Float peak, Starts starts, int start) {
    const int below = starts.below.points;
    const Float scale =
        peak / (start < below ? point(starts.below, start) : point(starts.above, start - below));
    const Float inverse = inverse_or_zero(scale);
    Float qq = N::splat(0), rq = qq, rr = qq;
    TQ_SEARCH_UNROLL for (int i = 0; i < kSize; ++i) {
      const Float v = x[i] * inverse, q = grid.nearest(v), r = v - q;
      qq += q * q;
      rq += r * q;
      rr += r * r;
    }
    const Float slope = rq * inverse_or_zero(qq);
    return {scale + scale * slope, N::splat(0), (rr - slope * rq) * scale * scale};
  }

  // ---- With an offset, which stays at or below `max_offset`

  template <int kSize, typename Numbers>
  TQ_SEARCH_STEP Extremes extremes_of(Numbers x, float max_offset) {
    Extremes found = {N::splat(max_offset), x[0]};
    TQ_SEARCH_UNROLL for (int i = 0; i < kSize; ++i) {
      found = {N::min(found.low, x[i]), N::max(found.high, x[i])};
    }
    return found;
  }

  TQ_SEARCH_STEP int affine_starts(Starts starts) {
    return starts.insets.points * starts.insets.points;
  }

  // The levels 0 to `top`, with their ends inside the extremes by this start's pair of insets.
  TQ_SEARCH_STEP Fit affine_start(Extremes extremes, float top, Starts starts, int start) {
    const float below = point(starts.insets, start / starts.insets.points);
    const float above = point(starts.insets, start % starts.insets.points);
    const Float scale = (extremes.high - extremes.low) / (top + below + above);
    return {scale, extremes.low + scale * below, N::splat(__builtin_inff())};
  }

  // Rounds as `from` does, and gives the best scale and offset for the levels so found.
  template <int kSize, typename Grid, typename Numbers>
  TQ_SEARCH_STEP Fit refit_affine(Grid grid, Numbers x, Fit from, float max_offset) {
    const Float scale = from.scale, offset = from.offset, inverse = inverse_or_zero(scale);
    Float q1 = N::splat(0), r1 = q1, qq = q1, rq = q1, rr = q1;
    TQ_SEARCH_UNROLL for (int i = 0; i < kSize; ++i) {
      const Float v = (x[i] - offset) * inverse, q = grid.nearest(v), r = v - q;
      q1 += q;
      r1 += r;
      qq += q * q;
      rq += r * q;
      rr += r * r;
    }
    // r ~ slope * q + shift. With all levels equal the determinant is 0, and the offset stays.
    const float n = float(kSize);
    const Float free_shift = (qq * r1 - q1 * rq) * inverse_or_zero(n * qq - q1 * q1);
    const Float shift = N::min(free_shift, (max_offset - offset) * inverse);
    const Float slope = (rq - shift * q1) * inverse_or_zero(qq);
    const Float left = rr - slope * (rq - shift * q1) - shift * (2.0f * r1 - n * shift);
    return {scale + scale * slope, offset + scale * shift, left * scale * scale};
  }

 private:
  TQ_SEARCH_STEP float point(Sweep sweep, int i) { return sweep.first + sweep.spacing * float(i); }
};

// The rising levels of Format's table, up to that of kCode. Recursion makes each one a constant.
template <typename N, typename Format, int kCode = Format::kLevels - 1>
struct TableGrid {
  typedef typename N::Float Float;
  typedef TableGrid<N, Format, kCode - 1> Lower;

  TQ_SEARCH_STEP Float nearest(Float v) {
    constexpr float kLevel = Format::level(kCode);
    const Float lower = Lower::nearest(v);
    return v > threshold() ? N::splat(kLevel) : lower;
  }

  TQ_SEARCH_STEP typename N::Int code(Float v) {
    return Lower::code(v) + N::one_if(v > threshold());
  }

 private:
  TQ_SEARCH_STEP float threshold() {
    constexpr float kMiddle = float(Format::level(kCode - 1) + Format::level(kCode)) / 2;
    return kMiddle;
  }
};

template <typename N, typename Format>
struct TableGrid<N, Format, 0> {
  typedef typename N::Float Float;
  typedef typename N::Int Int;

  TQ_SEARCH_STEP Float nearest(Float) { return N::splat(float(Format::kLow)); }
  TQ_SEARCH_STEP Int code(Float) { return Int{}; }
};

}  // namespace tq
