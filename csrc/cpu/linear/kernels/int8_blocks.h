// A block of one vector of rows, in the two forms that int8_tile.h multiplies.
#pragma once

#include "cpu/linear/kernels/tile.h"

namespace tq::TQ_ISA {

template <Scheme S>
inline constexpr int kMultipliers = S.has_group_scales ? S.groups : 0;
template <Scheme S>
inline constexpr int kMinimumPairs = S.has_minimum ? kMultipliers<S> / 2 : 0;

// Unpacked as it is read.
template <class F>
struct PackedBlock {
  using D = Dot<F::kScheme>;
  Block block;
  U32* four_scales;  // room for those of the present group and its neighbours
  mutable Steps<F> steps{};

  // Groups are taken in order.
  TQ_INLINE void begin_group(int g) const {
    if constexpr (F::kScheme.has_group_scales) {
      if (g % 4 == 0) *four_scales = F::group_scales(block, g / 4);
    }
  }
  TQ_INLINE U32 operand(int step) const { return D::operand(steps.codes(block, step)); }
  TQ_INLINE F32 scale() const { return F::scale(block); }
  TQ_INLINE F32 minimum() const { return F::minimum(block); }
  TQ_INLINE I32 multiplier(int g) const {
    if constexpr (F::kScheme.has_float_groups) return I32(F::group_scale(*four_scales, g % 4));
    return D::multiplier(*four_scales, g % 4);
  }
  // Two group minimums as int16, in the order of paired_index.
  TQ_INLINE U32 minimum_pair(int pair) const {
    return as_pairs(F::group_minimums(block, pair / 2) >> pair % 2 * 8 & 0x00ff00ffu);
  }
};

// Unpacked beforehand. Where the instruction set multiplies matrices, the operands of each two
// steps are kept as it takes them.
template <Scheme S, class Matrices = Int8Matrices>
struct ExpandedBlock {
  static constexpr bool kHoldsMatrices = requires { Matrices::add; };
  static constexpr int kScale = S.block / 4, kMinimum = kScale + 1;
  static constexpr int kFirstMultiplier = kMinimum + S.has_minimum;
  static constexpr int kFirstPair = kFirstMultiplier + kMultipliers<S>;
  U32 vectors[kFirstPair + kMinimumPairs<S>];

  TQ_INLINE U32 operand(int step) const { return vectors[step]; }
  TQ_INLINE F32 scale() const { return F32(vectors[kScale]); }
  TQ_INLINE F32 minimum() const { return F32(vectors[kMinimum]); }
  TQ_INLINE I32 multiplier(int g) const { return I32(vectors[kFirstMultiplier + g]); }
  TQ_INLINE U32 minimum_pair(int pair) const { return vectors[kFirstPair + pair]; }

  template <class F>
  TQ_INLINE void fill(PackedBlock<F> source, Fetcher& fetcher) {
    TQ_UNROLL for (int step = 0; step < S.block / 4; step += 2) {
      if (4 * step % cpu::kFetchInterval == 0) fetcher.advance();
      U32 first = source.operand(step), second = source.operand(step + 1);
      if constexpr (kHoldsMatrices) Matrices::pair_rows(first, second);
      vectors[step] = first, vectors[step + 1] = second;
    }
    vectors[kScale] = U32(source.scale());
    if constexpr (S.has_minimum) vectors[kMinimum] = U32(source.minimum());
    if constexpr (kMultipliers<S> > 0) {
      TQ_UNROLL for (int g = 0; g < kMultipliers<S>; ++g) {
        source.begin_group(g);
        vectors[kFirstMultiplier + g] = U32(source.multiplier(g));
      }
    }
    if constexpr (kMinimumPairs<S> > 0) {
      TQ_UNROLL for (int p = 0; p < kMinimumPairs<S>; ++p) {
        vectors[kFirstPair + p] = source.minimum_pair(p);
      }
    }
  }
};

}  // namespace tq::TQ_ISA
