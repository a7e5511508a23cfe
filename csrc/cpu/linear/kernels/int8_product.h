// Weights times int8 activations. Prefill runs a tile on a chunk that was unpacked once into L1,
// where it depends on the scheme alone.
#pragma once

#include "cpu/linear/kernels/int8_decode.h"
#include "cpu/linear/kernels/int8_matrices.h"

namespace tq::TQ_ISA {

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
      U32 four_scales;
      out++->fill(PackedBlock<F>{tile_block<F>(panels, b, v), &four_scales}, fetcher);
    }
  }
}

template <Scheme S, int kTokens>
void prefill_int8(const void* expanded, int blocks, const uint8_t* prepared, float* sums,
                  cpu::Lookahead& lookahead) {
  using Tile = Int8Tile<S, kTileVectors, kTokens>;
  constexpr int kTotals = kTokens * kTileVectors;
  constexpr int kOperands = ExpandedBlock<S>::kHoldsMatrices ? 16 : 8;
  constexpr bool kInRegisters = !S.has_group_scales && 2 * kTotals + kOperands <= kRegisters;
  const auto* w = static_cast<const ExpandedBlock<S>*>(expanded);
  const auto* x = reinterpret_cast<const ActivationBlock<S>*>(prepared);
  Fetcher fetcher(lookahead);
  const auto fetch = [&](int g) TQ_INLINE_LAMBDA {
    if (g * S.group % cpu::kFetchInterval == 0) fetcher.advance();
  };
  F32 held[kTotals], *const stored = reinterpret_cast<F32*>(sums);
  TQ_UNROLL for (int i = 0; i < kInRegisters * kTotals; ++i) held[i] = stored[i];
  for (int b = 0; b < blocks; ++b, w += kTileVectors) {
    typename Tile::Integers integers = {};
    if constexpr (ExpandedBlock<S>::kHoldsMatrices) {
      MatrixSums<S, kTileVectors, kTokens>::find(w, x + b, integers, fetch);
    } else {
      TQ_NO_UNROLL for (int g = 0; g < S.groups; ++g) fetch(g),
          Tile::add_group(w, x + b, g, integers);
    }
    Tile::add_to_totals(w, x + b, integers, kInRegisters ? held : stored, kTileVectors);
  }
  TQ_UNROLL for (int i = 0; i < kInRegisters * kTotals; ++i) stored[i] = held[i];
}

template <class F>
constexpr cpu::Product int8_product() {
  constexpr Scheme S = F::kScheme;
  cpu::Product product{.block = S.block,
                       .chunk = kInt8Chunk,
                       .token_bytes = kInt8Chunk / S.block * sizeof(ActivationBlock<S>),
                       .tile_panels = kTilePanels,
                       .tile_tokens = kInt8TileTokens,
                       .decode_tokens = kDecodeTokensOf<F>,
                       .prepare = quantize_activations<S>,
                       .expand = expand_int8<F>};
  for_each_count<kDecodeTokensOf<F>>([&]<int n> { product.decode[n - 1] = decode_int8<F, n>; });
  for_each_count<kInt8TileTokens>([&]<int n> { product.prefill[n - 1] = prefill_int8<S, n>; });
  return product;
}

}  // namespace tq::TQ_ISA
