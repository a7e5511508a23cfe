// The integer sums of int8_tile.h, where one instruction multiplies two tokens by two rows over two
// steps. Sums keep that 2 x 2 shape through a block, and only then become a row in each lane.
#pragma once

#include "cpu/linear/kernels/int8_tile.h"

namespace tq::TQ_ISA {

template <Scheme S, int kVectors, int kTokens, class Matrices = Int8Matrices>
struct MatrixSums {
  using Tile = Int8Tile<S, kVectors, kTokens>;
  using X = ActivationBlock<S>;
  using W = ExpandedBlock<S>;
  static constexpr int kPairs = (kTokens + 1) / 2;
  using Squares = I32[kPairs][2 * kVectors];

  // An odd token out is paired with itself.
  static TQ_INLINE const X& token(const X* x, int t) {
    return x[min(t, kTokens - 1) * Tile::kTokenStride];
  }

  // The group's activations stay in registers, while each two rows of weights go past them.
  static TQ_INLINE void add_group(const W* w, const X* x, int g, Squares& sums) {
    U32 tokens[kPairs][S.group / 8];
    TQ_UNROLL for (int p = 0; p < kPairs; ++p) {
      TQ_UNROLL for (int i = 0; i < S.group / 8; ++i) {
        const int at = g * S.group;
        tokens[p][i] =
            Matrices::pair_tokens(token(x, 2 * p).codes + at, token(x, 2 * p + 1).codes + at, i);
      }
    }
    TQ_UNROLL for (int s = 0; s < 2 * kVectors; ++s) {
      const W& block = w[s / 2];
      I32 runs[kPairs] = {};
      TQ_UNROLL for (int i = 0; i < S.group / 8; ++i) {
        const U32 rows = block.operand(g * S.group_steps + 2 * i + s % 2);
        TQ_UNROLL for (int p = 0; p < kPairs; ++p) runs[p] =
            Matrices::add(runs[p], tokens[p][i], rows);
      }
      TQ_UNROLL for (int p = 0; p < kPairs; ++p) {
        if constexpr (S.has_group_scales) {
          const I32 multiplier = Matrices::for_rows(block.multiplier(g), s % 2);
          sums[p][s] = Tile::add_scaled(sums[p][s], runs[p], multiplier);
        } else {
          sums[p][s] = runs[p];
        }
      }
    }
  }

  template <class Before>
  static TQ_INLINE void find(const W* w, const X* x, typename Tile::Integers& sums, Before before) {
    Squares squares = {};
    TQ_NO_UNROLL for (int g = 0; g < S.groups; ++g) before(g), add_group(w, x, g, squares);
    for_each_sum(sums, [&](int t, int v) TQ_INLINE_LAMBDA {
      sums[t][v] = Matrices::of_token(squares[t / 2][2 * v], squares[t / 2][2 * v + 1], t % 2);
    });
  }
};

}  // namespace tq::TQ_ISA
