// Weights times int8 activations, with exact integer sums inside a block.
//
// A lane is a row of the weight, so a step broadcasts four activations and multiplies them into
// kLanes rows at once. One routine, `add_block`, does that for a tile of vectors by tokens. Decode
// runs it on the packed bytes; prefill runs it on a chunk that was unpacked once into L1, where it
// depends on the scheme alone.
#pragma once

#include "cpu/kernels/int8_activations.h"
#include "cpu/kernels/tile.h"

namespace tq::TQ_ISA {

inline constexpr int kInt8Chunk = 512;

// A block of one vector of rows, unpacked as it is read.
template <class F>
struct PackedBlock {
  using D = Dot<F::kScheme>;
  Block block;

  TQ_INLINE U32 operand(int step) const { return D::operand(F::codes(block, step)); }
  TQ_INLINE F32 scale() const { return F::scale(block); }
  TQ_INLINE F32 minimum() const { return F::minimum(block); }
  TQ_INLINE I32 multiplier(int g) const {
    return D::multiplier(F::group_scales(block, g / 4), g % 4);
  }
  // Two group minimums as int16, in the order of paired_index.
  TQ_INLINE U32 minimum_pair(int pair) const {
    return F::group_minimums(block, pair / 2) >> pair % 2 * 8 & 0x00ff00ffu;
  }
};

// The same, unpacked beforehand.
template <Scheme S>
struct ExpandedBlock {
  static constexpr int kMultipliers = S.has_group_scales ? S.groups : 0;
  static constexpr int kPairs = S.has_minimum ? kMultipliers / 2 : 0;
  static constexpr int kScale = S.block / 4, kMinimum = kScale + 1;
  static constexpr int kFirstMultiplier = kMinimum + S.has_minimum;
  static constexpr int kFirstPair = kFirstMultiplier + kMultipliers;
  U32 vectors[kFirstPair + kPairs];

  TQ_INLINE U32 operand(int step) const { return vectors[step]; }
  TQ_INLINE F32 scale() const { return F32(vectors[kScale]); }
  TQ_INLINE F32 minimum() const { return F32(vectors[kMinimum]); }
  TQ_INLINE I32 multiplier(int g) const { return I32(vectors[kFirstMultiplier + g]); }
  TQ_INLINE U32 minimum_pair(int pair) const { return vectors[kFirstPair + pair]; }

  template <class F>
  TQ_INLINE void fill(PackedBlock<F> source, Fetcher& fetcher) {
    TQ_UNROLL for (int step = 0; step < S.block / 4; ++step) {
      if (4 * step % cpu::kFetchInterval == 0) fetcher.advance();
      vectors[step] = source.operand(step);
    }
    vectors[kScale] = U32(source.scale());
    if constexpr (S.has_minimum) vectors[kMinimum] = U32(source.minimum());
    if constexpr (kMultipliers > 0) {
      TQ_UNROLL for (int g = 0; g < kMultipliers; ++g) {
        vectors[kFirstMultiplier + g] = U32(source.multiplier(g));
      }
    }
    if constexpr (kPairs > 0) {
      TQ_UNROLL for (int p = 0; p < kPairs; ++p) vectors[kFirstPair + p] = source.minimum_pair(p);
    }
  }
};

// kVectors vectors of rows by kTokens tokens. `w` is one block of each vector, and `x` the same
// block of the first token.
template <Scheme S, int kVectors, int kTokens>
struct Int8Tile {
  using D = Dot<S>;
  using X = ActivationBlock<S>;
  using Integers = I32[kTokens][kVectors];
  using Floats = F32[kTokens][kVectors];
  static constexpr int kTokenStride = kInt8Chunk / S.block;
  static_assert(D::kOffset == 0 || D::kRunSteps == S.group_steps);
  static_assert(int64_t{S.block} * S.magnitude * kMaxActivation * 128 <= INT32_MAX,
                "a block's sum must fit with the largest group scales");

  // Each run joins `sums` as soon as it ends, which frees its register for the next.
  template <class W>
  static TQ_INLINE void add_group(const W* w, const X* x, int g, Integers& sums) {
    Integers runs;
    TQ_UNROLL for (int i = 0; i < S.group_steps; ++i) {
      const int step = g * S.group_steps + i;
      U32 operands[kVectors];
      TQ_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] = w[v].operand(step);
      for_each_sum(runs, [&](int t, int v) TQ_INLINE_LAMBDA {
        const X& token = x[t * kTokenStride];
        const U32 four = splat_word(token.codes + 4 * step);
        I32& run = runs[t][v];
        if (i % D::kRunSteps > 0) {
          run = D::add(run, operands[v], four);
        } else if (D::kOffset != 0) {
          run = D::add(I32(splat_word(token.starts + g)), operands[v], four);
        } else {
          run = D::first(operands[v], four);
        }
        if ((i + 1) % D::kRunSteps > 0) return;
        if constexpr (S.has_group_scales) {
          sums[t][v] = D::add_scaled(sums[t][v], run, w[v].multiplier(g));
        } else {
          sums[t][v] = D::add_total(sums[t][v], run);
        }
      });
    }
  }

  template <class W>
  static TQ_INLINE void add_minimums(const W* w, const X* x, Floats& totals) {
    if constexpr (S.has_group_scales) {
      Integers sums = {};
      TQ_UNROLL for (int pair = 0; pair < S.groups / 2; ++pair) {
        for_each_sum(sums, [&](int t, int v) TQ_INLINE_LAMBDA {
          const U32 group_sums = splat_word(x[t * kTokenStride].group_sums + 2 * pair);
          sums[t][v] = add_pair_products(sums[t][v], w[v].minimum_pair(pair), group_sums);
        });
      }
      for_each_sum(totals, [&](int t, int v) TQ_INLINE_LAMBDA {
        const F32 scale = w[v].minimum() * x[t * kTokenStride].scale;
        totals[t][v] = fma(-convert<F32>(sums[t][v]), scale, totals[t][v]);
      });
    } else {
      for_each_sum(totals, [&](int t, int v) TQ_INLINE_LAMBDA {
        totals[t][v] = fma(w[v].minimum(), splat(x[t * kTokenStride].scaled_sum), totals[t][v]);
      });
    }
  }

  // Calls before(g) ahead of each group. Packed blocks need kUnroll, to make their shifts constant.
  template <bool kUnroll, class W, class Before>
  static TQ_INLINE void add_block(const W* w, const X* x, Floats& totals, Before before) {
    Integers sums = {};
    if constexpr (kUnroll) {
      TQ_UNROLL for (int g = 0; g < S.groups; ++g) before(g), add_group(w, x, g, sums);
    } else {
      TQ_NO_UNROLL for (int g = 0; g < S.groups; ++g) before(g), add_group(w, x, g, sums);
    }
    for_each_sum(totals, [&](int t, int v) TQ_INLINE_LAMBDA {
      const F32 scale = w[v].scale() * x[t * kTokenStride].scale;
      totals[t][v] = fma(convert<F32>(sums[t][v]), scale, totals[t][v]);
    });
    if constexpr (S.has_minimum) add_minimums(w, x, totals);
  }
};

template <class F, int kTokens>
void decode_int8(const uint8_t* panel, int blocks, const uint8_t* prepared, float* sums,
                 cpu::Streams ahead) {
  constexpr Scheme S = F::kScheme;
  constexpr int kVectors = kTokens <= 2 ? kPanelVectors : 1, kPasses = kPanelVectors / kVectors;
  using Tile = Int8Tile<S, kVectors, kTokens>;
  const auto* x = reinterpret_cast<const ActivationBlock<S>*>(prepared);
  for (int b = 0; b < blocks; ++b, panel += kPackedBytes<F>) {
    TQ_NO_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const int first_row = pass * kVectors * kLanes;
      PackedBlock<F> w[kVectors];
      for (int v = 0; v < kVectors; ++v) w[v] = {{panel, first_row + v * kLanes}};
      typename Tile::Floats totals;
      load_sums(sums + first_row, totals);
      Tile::template add_block<true>(w, x + b, totals, [&](int g) TQ_INLINE_LAMBDA {
        prefetch_part<F, kPasses * S.groups>(ahead, (b * kPasses + pass) * S.groups + g);
      });
      store_sums(sums + first_row, totals);
    }
  }
}

template <class F>
void expand_int8(const uint8_t* const* panels, int blocks, void* __restrict expanded,
                 cpu::Lookahead& lookahead) {
  using Expanded = ExpandedBlock<F::kScheme>;
  static_assert(sizeof(Expanded) * kTileVectors * (kInt8Chunk / F::kScheme.block) <=
                cpu::kMaxExpandedBytes);
  auto* out = static_cast<Expanded*>(expanded);
  Fetcher fetcher(lookahead);
  for (int b = 0; b < blocks; ++b) {
    TQ_NO_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      out++->fill(PackedBlock<F>{tile_block<F>(panels, b, v)}, fetcher);
    }
  }
}

template <Scheme S, int kTokens>
void prefill_int8(const void* expanded, int blocks, const uint8_t* prepared, float* sums,
                  cpu::Lookahead& lookahead) {
  using Tile = Int8Tile<S, kTileVectors, kTokens>;
  const auto* w = static_cast<const ExpandedBlock<S>*>(expanded);
  const auto* x = reinterpret_cast<const ActivationBlock<S>*>(prepared);
  Fetcher fetcher(lookahead);
  typename Tile::Floats totals;
  load_sums(sums, totals);
  for (int b = 0; b < blocks; ++b, w += kTileVectors) {
    Tile::template add_block<false>(w, x + b, totals, [&](int g) TQ_INLINE_LAMBDA {
      if (g * S.group % cpu::kFetchInterval == 0) fetcher.advance();
    });
  }
  store_sums(sums, totals);
}

template <class F>
constexpr cpu::Product int8_product() {
  constexpr Scheme S = F::kScheme;
  constexpr int kDecoded = S.has_group_scales ? kGroupedDecodeTokens : kDecodeTokens;
  cpu::Product product{.block = S.block,
                       .chunk = kInt8Chunk,
                       .token_bytes = kInt8Chunk / S.block * sizeof(ActivationBlock<S>),
                       .tile_panels = kTilePanels,
                       .tile_tokens = kInt8TileTokens,
                       .decode_tokens = kDecoded,
                       .prepare = quantize_activations<S>,
                       .expand = expand_int8<F>};
  for_each_count<kDecoded>([&]<int n> { product.decode[n - 1] = decode_int8<F, n>; });
  for_each_count<kInt8TileTokens>([&]<int n> { product.prefill[n - 1] = prefill_int8<S, n>; });
  return product;
}

}  // namespace tq::TQ_ISA
