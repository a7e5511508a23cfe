// What every attention kernel starts from: the instruction set, and moves between lanes.
#pragma once

#include "cpu/attention/kernel_table.h"
#include "cpu/attention/kernels/shuffle.h"

// clang-format off
#define TQ_ATTENTION_ISA_HEADER <cpu/attention/kernels/isa/TQ_ISA.h>
// clang-format on
#include TQ_ATTENTION_ISA_HEADER

namespace tq::TQ_ISA::attention {

using cpu::attention::Cache;
using cpu::attention::Job;
using cpu::attention::KeyRange;
using cpu::attention::Logits;
using cpu::attention::Partial;
using cpu::attention::Query;

inline constexpr float kInfinity = __builtin_inff();
inline constexpr int kBlockVectors = kKvBlock / kLanes;

constexpr int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

template <int... kLane>
constexpr I32 numbered(std::integer_sequence<int, kLane...>) {
  return I32{kLane...};
}
inline constexpr I32 kLaneIndex = numbered(std::make_integer_sequence<int, kLanes>());

template <int kDistance>
struct Sources {
  static constexpr int partner(int i) { return i ^ kDistance; }
  static constexpr int lower(int i) { return i & kDistance ? kLanes + i - kDistance : i; }
  static constexpr int upper(int i) { return lower(i) + kDistance; }
};

// Lane i gets lane i ^ kDistance.
template <int kDistance>
TQ_INLINE F32 partners(F32 v) {
  return shuffle<Sources<kDistance>::partner>(v, v);
}

// Swaps the lanes of a whose index has the bit kDistance with the lanes of b that lack it.
template <int kDistance>
TQ_INLINE void exchange(F32& a, F32& b) {
  const F32 lower = shuffle<Sources<kDistance>::lower>(a, b);
  b = shuffle<Sources<kDistance>::upper>(a, b);
  a = lower;
}

template <int kDistance = kLanes / 2>
TQ_INLINE void transpose(F32 (&v)[kLanes]) {
  TQ_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kDistance)) exchange<kDistance>(v[i], v[i | kDistance]);
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(v);
}

// to[c][r] = from[r][c], for a whole number of vectors each way.
inline void transpose(const float* from, int64_t from_stride, int rows, int columns, float* to,
                      int64_t to_stride) {
  for (int r = 0; r < rows; r += kLanes) {
    for (int c = 0; c < columns; c += kLanes) {
      F32 v[kLanes];
      TQ_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = load<F32>(from + (r + i) * from_stride + c);
      transpose(v);
      TQ_UNROLL for (int i = 0; i < kLanes; ++i) store(to + (c + i) * to_stride + r, v[i]);
    }
  }
}

// Lane i of the result is the sum of the lanes of v[i].
template <int kCount = kLanes>
TQ_INLINE F32 lane_sums(const F32* v) {
  if constexpr (kCount == 1) {
    return v[0];
  } else {
    F32 a = lane_sums<kCount / 2>(v), b = lane_sums<kCount / 2>(v + kCount / 2);
    exchange<kCount / 2>(a, b);
    return a + b;
  }
}

// All lanes combined, in every lane.
template <int kDistance = kLanes / 2, class Combine>
TQ_INLINE F32 fold(F32 v, Combine combine) {
  v = combine(v, partners<kDistance>(v));
  if constexpr (kDistance > 1) return fold<kDistance / 2>(v, combine);
  return v;
}

TQ_INLINE F32 fold_sum(F32 v) {
  return fold(v, [](F32 a, F32 b) TQ_INLINE_LAMBDA { return a + b; });
}

TQ_INLINE F32 fold_max(F32 v) {
  return fold(v, [](F32 a, F32 b) TQ_INLINE_LAMBDA { return max(a, b); });
}

TQ_INLINE bool any(I32 flags) {
  const auto either = [](F32 a, F32 b) TQ_INLINE_LAMBDA { return F32(I32(a) | I32(b)); };
  return I32(fold(F32(flags), either))[0] != 0;
}

TQ_INLINE F32 magnitude(F32 v) { return F32(I32(v) & INT32_MAX); }

}  // namespace tq::TQ_ISA::attention
