// The search of formats/search.h for a block of 32 numbers. 16 lanes share a block, and each tries
// one of the starts. It rounds as the CPU does, so that a cache holds the same bytes on both.
#pragma once

#include "elements.h"

// A fused multiply-add would round differently from the CPU's search.
#pragma STDC FP_CONTRACT OFF

#include "formats/search.h"

constant constexpr uint kSearchLanes = 16;
constant constexpr float kLargestHalf = 65504.0f;

struct Numbers {
  typedef float Float;
  typedef uint Int;

  static TQ_INLINE float splat(float value) { return value; }
  static TQ_INLINE float abs(float v) { return metal::abs(v); }
  static TQ_INLINE float min(float a, float b) { return metal::min(a, b); }
  static TQ_INLINE float max(float a, float b) { return metal::max(a, b); }
  static TQ_INLINE uint one_if(bool condition) { return uint(condition); }
};
typedef tq::Search<Numbers> Search;
typedef Search::Fit Fit;

// The levels of a format's description: a table's, or the integers from kLow to kHigh.
template <typename Format, bool kHasTable = Format::kHasTable>
struct Grid {
  static TQ_INLINE float nearest(float v) {
    return rint(min(max(v, float(Format::kLow)), float(Format::kHigh)));
  }
  static TQ_INLINE uint code(float v) { return uint(int(nearest(v)) - Format::kLow); }
};

template <typename Format>
struct Grid<Format, true> {
  static TQ_INLINE float nearest(float v) { return tq::TableGrid<Numbers, Format>::nearest(v); }
  static TQ_INLINE uint code(float v) { return tq::TableGrid<Numbers, Format>::code(v); }
};

// The best fit of the first `count` lanes, and the earliest of equals.
TQ_INLINE Fit best_of_lanes(Fit own, uint lane, int count) {
  if (int(lane) >= count || !(own.error < INFINITY)) own = Search::no_fit();
  TQ_UNROLL for (uint apart = 1; apart < kSearchLanes; apart *= 2) {
    const float4 other =
        simd_shuffle_xor(float4(own.scale, own.offset, own.error, 0.0f), ushort(apart));
    if ((lane & apart) != 0 ? other.z <= own.error : other.z < own.error)
      own = {other.x, other.y, other.z};
  }
  return own;
}

template <typename Format>
TQ_INLINE Fit fit_scale(const thread float* x, uint lane) {
  constexpr tq::Starts starts = Format::starts();
  static_assert(starts.below.points + starts.above.points <= int(kSearchLanes), "a lane for each");
  const Fit own =
      Search::try_scale<32>(Grid<Format>(), x, Search::peak_of<32>(x), starts, int(lane));
  return best_of_lanes(own, lane, Search::scale_starts(starts));
}

// Refines the best start once more.
template <typename Format>
TQ_INLINE Fit fit_affine(const thread float* x, uint lane) {
  constexpr tq::Starts starts = Format::starts();
  static_assert(starts.insets.points * starts.insets.points <= int(kSearchLanes),
                "a lane for each");
  const Search::Extremes extremes = Search::extremes_of<32>(x, kLargestHalf);
  const Fit start = Search::affine_start(extremes, float(Format::kHigh), starts, int(lane));
  const Fit own = Search::refit_affine<32>(Grid<Format>(), x, start, kLargestHalf);
  const Fit best = best_of_lanes(own, lane, Search::affine_starts(starts));
  return Search::better(best, Search::refit_affine<32>(Grid<Format>(), x, best, kLargestHalf));
}
