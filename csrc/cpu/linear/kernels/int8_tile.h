// One block of weights times int8 activations, for a tile of vectors by tokens.
//
// A lane is a row of the weight, so a step broadcasts four activations and multiplies them into
// kLanes rows at once. Sums are exact integers until the block's end, but that with float groups
// they are the bits of floats.
#pragma once

#include "cpu/linear/kernels/int8_activations.h"
#include "cpu/linear/kernels/int8_blocks.h"

namespace tq::TQ_ISA {

inline constexpr int kInt8Chunk = 512;

// `w` is one block of each vector, and `x` the same block of the first token.
template <Scheme S, int kVectors, int kTokens>
struct Int8Tile {
  using D = Dot<S>;
  using X = ActivationBlock<S>;
  using Integers = I32[kTokens][kVectors];
  static constexpr int kTokenStride = kInt8Chunk / S.block;
  static_assert(int64_t{S.block} * S.magnitude * kMaxActivation * 128 <= INT32_MAX,
                "a block's sum must fit with the largest group scales");

  static TQ_INLINE I32 add_scaled(I32 sum, I32 run, I32 multiplier) {
    if (!S.has_float_groups) return D::add_scaled(sum, run, multiplier);
    return pinned(I32(fma(convert<F32>(D::add_total(I32{}, run)), F32(multiplier), F32(sum))));
  }

  // Each run joins `sums` as soon as it ends, which frees its register for the next.
  template <class W>
  static TQ_INLINE void add_group(const W* w, const X* x, int g, Integers& sums) {
    Integers runs;
    TQ_UNROLL for (int i = 0; i < S.group_steps; ++i) {
      if (i % 4 == 0) forget_loads();
      U32 operands[kVectors];
      TQ_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] =
          w[v].operand(g * S.group_steps + i);
      for_each_sum(runs, [&](int t, int v) TQ_INLINE_LAMBDA {
        const X& token = x[t * kTokenStride];
        const int8_t* group = token.codes + g * S.group;
        I32& run = runs[t][v];
        if (i % D::kRunSteps > 0) {
          run = D::add(run, operands[v], group, i);
        } else if (D::kOffset != 0) {
          const int32_t* start = token.starts + (g * S.group_steps + i) / D::kRunSteps;
          run = D::add(I32(splat_word(start)), operands[v], group, i);
        } else {
          run = D::first(operands[v], group, i);
        }
        if ((i + 1) % D::kRunSteps > 0) return;
        if constexpr (S.has_group_scales) {
          sums[t][v] = add_scaled(sums[t][v], run, w[v].multiplier(g));
        } else {
          sums[t][v] = D::add_total(sums[t][v], run);
        }
      });
    }
  }

  // totals: (kTokens, stride). Each is read and written once, so they can stay in memory.
  template <class W>
  static TQ_INLINE void add_to_totals(const W* w, const X* x, const Integers& sums, F32* totals,
                                      int stride) {
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      forget_loads();
      const F32 scale = w[v].scale();
      F32 column[kTokens];
      TQ_UNROLL for (int t = 0; t < kTokens; ++t) {
        const F32 both = scale * x[t * kTokenStride].scale;
        const F32 sum = S.has_float_groups ? F32(sums[t][v]) : convert<F32>(sums[t][v]);
        column[t] = fma(sum, both, totals[t * stride + v]);
      }
      if constexpr (S.has_minimum) add_minimums(w[v], x, column);
      TQ_UNROLL for (int t = 0; t < kTokens; ++t) totals[t * stride + v] = column[t];
    }
  }

  template <class W>
  static TQ_INLINE void add_minimums(const W& w, const X* x, F32 (&column)[kTokens]) {
    const F32 minimum = w.minimum();
    I32 sums[kTokens] = {};
    if constexpr (S.has_group_scales) {
      TQ_UNROLL for (int pair = 0; pair < kMinimumPairs<S>; ++pair) {
        if (pair == 4) forget_loads();
        const U32 minimums = w.minimum_pair(pair);
        TQ_UNROLL for (int t = 0; t < kTokens; ++t) {
          sums[t] = add_pair_products(sums[t], minimums, x[t * kTokenStride].group_sums, pair);
        }
      }
    }
    TQ_UNROLL for (int t = 0; t < kTokens; ++t) {
      const X& token = x[t * kTokenStride];
      column[t] = S.has_group_scales ? fma(-convert<F32>(sums[t]), minimum * token.scale, column[t])
                                     : fma(minimum, splat(token.scaled_sum), column[t]);
    }
  }
};

}  // namespace tq::TQ_ISA
