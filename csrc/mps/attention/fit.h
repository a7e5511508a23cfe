// The search for the scale, and the offset, of a block of 32 numbers.
//
// It is the CPU's search (csrc/cpu/quantize/kernels/fit.h), step for step, so that a cache holds
// the same bytes on both. Here 16 lanes share a block, and each tries one of the starting points.
#pragma once

#include "elements.h"

// A fused multiply-add would round differently from the CPU's search.
#pragma STDC FP_CONTRACT OFF

constant constexpr uint kSearchLanes = 16;
constant constexpr float kLargestHalf = 65504.0f;

// The integers from kLow to kHigh; the code of kLow is 0.
template <int kLow, int kHigh>
struct IntegerGrid {
  static TQ_INLINE float nearest(float v) { return rint(min(max(v, float(kLow)), float(kHigh))); }
  static TQ_INLINE uint code(float v) { return uint(int(nearest(v)) - kLow); }
};

constant constexpr float kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                           1,    13,   25,  38,  53,  69,  89,  113};

struct Iq4Grid {
  static TQ_INLINE bool reaches(float v, uint i) {
    return v > (kIq4Levels[i - 1] + kIq4Levels[i]) / 2.0f;
  }
  static TQ_INLINE float nearest(float v) {
    float found = kIq4Levels[0];
    TQ_UNROLL for (uint i = 1; i < 16; ++i) found = reaches(v, i) ? float(kIq4Levels[i]) : found;
    return found;
  }
  static TQ_INLINE uint code(float v) {
    uint index = 0;
    TQ_UNROLL for (uint i = 1; i < 16; ++i) index += uint(reaches(v, i));
    return index;
  }
};

// number ~ scale * level + offset
struct Fit {
  float scale, offset, error;
};

// `count` evenly spaced numbers.
struct Sweep {
  float first, spacing;
  uint count;
};

TQ_INLINE float point_of(Sweep sweep, uint i) { return sweep.first + sweep.spacing * float(i); }

// 1 / v, or 0 for a v that is far below every FP16 scale: at most 2^-40.
TQ_INLINE float inverse_or_zero(float v) { return abs(v) > 9.094947e-13f ? 1.0f / v : 0.0f; }

// The best fit of the first `count` lanes, and the earliest of equals.
TQ_INLINE Fit best_of_lanes(Fit own, uint lane, uint count) {
  if (lane >= count || !(own.error < INFINITY)) own = {0.0f, 0.0f, INFINITY};
  TQ_UNROLL for (uint apart = 1; apart < kSearchLanes; apart *= 2) {
    const float4 other =
        simd_shuffle_xor(float4(own.scale, own.offset, own.error, 0.0f), ushort(apart));
    if ((lane & apart) != 0 ? other.z <= own.error : other.z < own.error)
      own = {other.x, other.y, other.z};
  }
  return own;
}

// Starts from the scale that puts the largest number at this lane's point of the sweeps, rounds,
// and solves for the scale that is best for those levels.
template <typename Grid>
TQ_INLINE Fit fit_scale(const thread float* x, uint lane, Sweep below, Sweep above) {
  float peak = 0.0f;
  TQ_UNROLL for (uint i = 0; i < 32; ++i) peak = abs(x[i]) > abs(peak) ? x[i] : peak;
  const float scale =
      peak / (lane < below.count ? point_of(below, lane) : point_of(above, lane - below.count));
  const float inverse = inverse_or_zero(scale);
  float qq = 0.0f, rq = 0.0f, rr = 0.0f;
  TQ_UNROLL for (uint i = 0; i < 32; ++i) {
    const float v = x[i] * inverse, q = Grid::nearest(v), r = v - q;
    qq += q * q;
    rq += r * q;
    rr += r * r;
  }
  const float slope = rq * inverse_or_zero(qq);
  const Fit own = {scale + scale * slope, 0.0f, (rr - slope * rq) * scale * scale};
  return best_of_lanes(own, lane, below.count + above.count);
}

template <typename Grid>
TQ_INLINE Fit refit_affine(const thread float* x, float scale, float offset) {
  const float inverse = inverse_or_zero(scale);
  float q1 = 0.0f, r1 = 0.0f, qq = 0.0f, rq = 0.0f, rr = 0.0f;
  TQ_UNROLL for (uint i = 0; i < 32; ++i) {
    const float v = (x[i] - offset) * inverse, q = Grid::nearest(v), r = v - q;
    q1 += q;
    r1 += r;
    qq += q * q;
    rq += r * q;
    rr += r * r;
  }
  const float free_shift = (qq * r1 - q1 * rq) * inverse_or_zero(32.0f * qq - q1 * q1);
  const float shift = min(free_shift, (kLargestHalf - offset) * inverse);
  const float slope = (rq - shift * q1) * inverse_or_zero(qq);
  const float left = rr - slope * (rq - shift * q1) - shift * (2.0f * r1 - 32.0f * shift);
  return {scale + scale * slope, offset + scale * shift, left * scale * scale};
}

// Starts from the grid whose ends lie inside the extremes by this lane's pair of insets, in
// levels, and then refines the best.
template <int kHigh>
TQ_INLINE Fit fit_affine(const thread float* x, uint lane) {
  typedef IntegerGrid<0, kHigh> Grid;
  float low = kLargestHalf, high = x[0];
  TQ_UNROLL for (uint i = 0; i < 32; ++i) {
    low = min(low, x[i]);
    high = max(high, x[i]);
  }
  const Sweep insets = {-0.35f, 0.35f, 3};
  const float below = point_of(insets, lane / 3), above = point_of(insets, lane % 3);
  const float scale = (high - low) / (float(kHigh) + below + above);
  const Fit best = best_of_lanes(refit_affine<Grid>(x, scale, low + scale * below), lane, 9);
  const Fit refined = refit_affine<Grid>(x, best.scale, best.offset);
  return refined.error < best.error ? refined : best;
}
