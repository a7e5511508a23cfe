// Weights times FP32 activations: the weight-only mode.
//
// Decode turns a step of codes into four vectors of floats and uses them at once. Prefill expands a
// chunk into L1 as floats, and then one kernel, a plain outer product, serves every format. Each
// chunk is summed from zero, which keeps rounding error from growing with the row's length.
#pragma once

#include "cpu/linear/kernels/int8_activations.h"
#include "cpu/linear/kernels/tile.h"

namespace tq::TQ_ISA {

inline constexpr int kChunkWords = 256;
static_assert(kChunkWords * kTileRows * sizeof(float) <= cpu::kMaxExpandedBytes);

// Gives the weights of one group, divided by kCorrection. Products of a code and its scales are
// exact in FP32, so there is at most one rounding, and the result is GGML's to the bit.
template <class F>
struct GroupValues {
  static constexpr Scheme S = F::kScheme;
  static constexpr float kCorrection = 1;
  Block block;
  unsigned first_step;
  F32 scale, minimum;
  mutable Steps<F> steps{};

  TQ_INLINE GroupValues(Block b, unsigned g)
      : block(b), first_step(g * S.group_steps), scale(F::scale(b)), minimum{} {
    if constexpr (S.has_minimum) minimum = F::minimum(b);
    if constexpr (S.has_float_groups) {
      scale *= F::group_scale(F::group_scales(b, g / 4), g % 4);
    } else if constexpr (S.has_group_scales) {
      scale *= convert<F32>(signed_byte(F::group_scales(b, g / 4), g % 4));
      if constexpr (S.has_minimum) {
        minimum *= -convert<F32>(signed_byte(F::group_minimums(b, g / 4), g % 4));
      }
    }
  }

  TQ_INLINE void get(unsigned step, F32 (&values)[4]) const {
    const U32 codes = subtract_bytes(steps.codes(block, first_step + step), S.offset);
    TQ_UNROLL for (int i = 0; i < 4; ++i) {
      const F32 code = convert<F32>(signed_byte(codes, i));
      values[i] = S.has_minimum ? fma(code, scale, minimum) : code * scale;
    }
  }
};

template <class F>
  requires requires { typename F::Element; }
struct GroupValues<F> {
  static constexpr float kCorrection = Decoder<typename F::Element>::kCorrection;
  Block block;

  TQ_INLINE GroupValues(Block b, unsigned) : block(b) {}
  TQ_INLINE void get(unsigned step, F32 (&values)[4]) const {
    Decoder<typename F::Element>::decode(F::elements(block, step), values);
  }
};

// For int8 activations on weights that no byte can hold: the same rounding, kept as floats.
template <int kBlock>
void round_activations(const float* x, int blocks, uint8_t* prepared) {
  auto* out = reinterpret_cast<float*>(prepared);
  for (int b = 0; b < blocks; ++b, x += kBlock, out += kBlock) {
    const Rounding rounding = block_rounding<kBlock>(x);
    for (int i = 0; i < kBlock; i += kLanes) {
      store(out + i, convert<F32>(rounding.codes(x + i)) * rounding.scale);
    }
  }
}

// What a 32-bit lane of a weight vector, and a word of prepared activations, holds: one float.
struct FloatWords {
  static constexpr int kWeights = 1;
  template <class F>
  using Values = GroupValues<F>;

  static TQ_INLINE F32 add(F32 sum, F32 w, const float* x) { return fma(w, splat(*x), sum); }

  template <int kBlock>
  static void prepare(const float* x, int blocks, uint8_t* prepared) {
    __builtin_memcpy(prepared, x, sizeof(float) * kBlock * blocks);
  }
};

// Calls visit(g) for each group. It unrolls 32 weights, which makes a step's place in them
// constant.
template <Scheme S, class Visit>
TQ_INLINE void for_each_group(Visit visit) {
  constexpr unsigned kTogether = 32 / S.group;
  TQ_NO_UNROLL for (unsigned set = 0; set < S.block / 32; ++set) {
    TQ_UNROLL for (unsigned i = 0; i < kTogether; ++i) visit(set * kTogether + i);
  }
}

template <class Words, class F, int kTokens>
void decode_floats(const cpu::Streams& streams, int blocks, const uint8_t* prepared, float* sums) {
  using Values = typename Words::template Values<F>;
  constexpr Scheme S = F::kScheme;
  constexpr int kStepWords = 4 / Words::kWeights;
  constexpr int kChains = kTokens == 1 || kStepWords < 4 ? 4 : 2;  // sums a token, to hide latency
  // Sums stay in registers through a panel's chunk, while prefetches of the next chunk take turns.
  constexpr int kTurnBytes = kPackedBytes<F> / (kPanelVectors * S.groups);
  int64_t ahead = streams.position + blocks * kPackedBytes<F>;
  int turn = 0;
  TQ_NO_UNROLL for (int vector = 0; vector < streams.count * kPanelVectors; ++vector) {
    const int p = vector / kPanelVectors, v = vector % kPanelVectors;
    const uint8_t* panel = streams.first + p * streams.stride + streams.position;
    const auto* x = reinterpret_cast<const float*>(prepared);
    F32 chains[kTokens][kChains] = {};
    for (int b = 0; b < blocks; ++b) {
      const uint8_t* block = panel + b * kPackedBytes<F>;
      for_each_group<S>([&](unsigned g) TQ_INLINE_LAMBDA {
        prefetch_bytes<kTurnBytes>(stream_address(streams, ahead) + turn * streams.stride);
        if (++turn == streams.count) turn = 0, ahead += kTurnBytes;
        const Values group({block, v * kLanes}, g);
        TQ_UNROLL for (int step = 0; step < S.group_steps; ++step, x += kStepWords) {
          F32 values[kStepWords];
          group.get(step, values);
          TQ_UNROLL for (int i = 0; i < kStepWords; ++i) {
            TQ_UNROLL for (int t = 0; t < kTokens; ++t) {
              F32& chain = chains[t][(step * kStepWords + i) % kChains];
              chain = Words::add(chain, values[i], x + t * kChunkWords + i);
            }
          }
        }
      });
    }
    TQ_UNROLL for (int t = 0; t < kTokens; ++t) {
      F32 total = chains[t][0];
      TQ_UNROLL for (int c = 1; c < kChains; ++c) total += chains[t][c];
      float* out = sums + t * cpu::kDecodeSumsStride + p * streams.rows + v * kLanes;
      store(out, load<F32>(out) + total * Values::kCorrection);
    }
  }
}

template <class Words, class F>
void expand_floats(const uint8_t* const* panels, int blocks, void* __restrict expanded,
                   cpu::Lookahead& lookahead) {
  using Values = typename Words::template Values<F>;
  constexpr Scheme S = F::kScheme;
  constexpr int kStepWords = 4 / Words::kWeights;
  Fetcher fetcher(lookahead);
  TQ_NO_UNROLL for (int v = 0; v < kTileVectors; ++v) {
    F32* out = static_cast<F32*>(expanded) + v;
    for (int b = 0; b < blocks; ++b) {
      for_each_group<S>([&](unsigned g) TQ_INLINE_LAMBDA {
        if (g * S.group % cpu::kFetchInterval == 0) fetcher.advance();
        const Values group(tile_block<F>(panels, b, v), g);
        TQ_UNROLL for (int step = 0; step < S.group_steps; ++step) {
          F32 values[kStepWords];
          group.get(step, values);
          TQ_UNROLL for (int i = 0; i < kStepWords; ++i, out += kTileVectors) {
            store(out, Values::kCorrection == 1 ? values[i] : values[i] * Values::kCorrection);
          }
        }
      });
    }
  }
}

template <class Words, int kBlock, int kTokens>
void prefill_floats(const void* expanded, int blocks, const uint8_t* prepared, float* sums,
                    cpu::Lookahead& lookahead) {
  constexpr int kIntervalWords = cpu::kFetchInterval / Words::kWeights;
  const auto* w = static_cast<const F32*>(expanded);
  const auto* x = reinterpret_cast<const float*>(prepared);
  Fetcher fetcher(lookahead);
  F32 totals[kTokens][kTileVectors] = {};
  for (int start = 0; start < blocks * kBlock; start += cpu::kFetchInterval) {
    fetcher.advance();
    TQ_UNROLL_TWICE for (int k = 0; k < kIntervalWords; ++k, ++x, w += kTileVectors) {
      for_each_sum(totals, [&](int t, int v) TQ_INLINE_LAMBDA {
        totals[t][v] = Words::add(totals[t][v], w[v], x + t * kChunkWords);
      });
    }
  }
  for_each_sum(totals, [&](int t, int v) TQ_INLINE_LAMBDA {
    float* out = sums + t * kTileRows + v * kLanes;
    store(out, load<F32>(out) + totals[t][v]);
  });
}

template <class F, class Words = FloatWords>
constexpr cpu::Product float_product() {
  constexpr int kBlock = F::kScheme.block;
  static_assert(kChunkWords * Words::kWeights <= cpu::kMaxChunk);
  cpu::Product product{.block = kBlock,
                       .chunk = kChunkWords * Words::kWeights,
                       .token_bytes = kChunkWords * sizeof(float),
                       .tile_panels = kTilePanels,
                       .tile_tokens = kFloatTileTokens,
                       .decode_tokens = kDecodeTokensOf<F>,
                       .prepare = Words::template prepare<kBlock>,
                       .expand = expand_floats<Words, F>};
  for_each_count<kDecodeTokensOf<F>>(
      [&]<int n> { product.decode[n - 1] = decode_floats<Words, F, n>; });
  for_each_count<kFloatTileTokens>(
      [&]<int n> { product.prefill[n - 1] = prefill_floats<Words, kBlock, n>; });
  return product;
}

}  // namespace tq::TQ_ISA
