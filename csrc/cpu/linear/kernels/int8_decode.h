// A few int8 tokens times packed weights, which is bound by memory.
//
// The streams take turns of 32 weights, a few cache lines each, so a long block is done in several.
#pragma once

#include "cpu/linear/kernels/int8_tile.h"

namespace tq::TQ_ISA {

// How far ahead each stream is prefetched. Further is slower, but for a format that reads the end
// of a block at its start.
template <class F>
inline constexpr int kPrefetchBytes =
    requires { F::kMostDecodeTokens; } ? kPackedBytes<F> + 256 : 768;

// Some vectors of one stream, and what they keep between the turns of a block.
template <class F, int kTokens>
struct Turns {
  static constexpr Scheme S = F::kScheme;
  static constexpr int kCount = S.block / 32, kGroups = 32 / S.group;
  // Eight sums leave registers for unpacking.
  static constexpr int kVectors = kTokens * kPanelVectors <= 8 ? kPanelVectors : 2;
  using Tile = Int8Tile<S, kVectors, kTokens>;

  typename Tile::Integers sums;
  U32 four_scales[kVectors];

  TQ_INLINE void take(int turn, Block first, const ActivationBlock<S>* x, F32* totals) {
    PackedBlock<F> w[kVectors];
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      w[v] = {{first.data, first.first_row + v * kLanes}, four_scales + v};
    }
    const auto add = [&](typename Tile::Integers& integers) TQ_INLINE_LAMBDA {
      if (turn == 0) {
        for_each_sum(integers, [&](int t, int v) TQ_INLINE_LAMBDA { integers[t][v] = I32{}; });
      }
      TQ_UNROLL for (int i = 0; i < kGroups; ++i) {
        TQ_UNROLL for (int v = 0; v < kVectors; ++v) w[v].begin_group(turn * kGroups + i);
        Tile::add_group(w, x, turn * kGroups + i, integers);
      }
      if (turn < kCount - 1) return;
      Tile::add_to_totals(w, x, integers, totals, cpu::kDecodeSumsStride / kLanes);
    };
    if constexpr (kCount > 1) {
      add(sums);
    } else {
      typename Tile::Integers in_registers;
      add(in_registers);
    }
  }
};

template <class F, int kTokens>
void decode_int8(const cpu::Streams& chunk, int blocks, const uint8_t* prepared, float* sums) {
  using T = Turns<F, kTokens>;
  constexpr int kTurnBytes = kPackedBytes<F> / T::kCount, kPasses = kPanelVectors / T::kVectors;
  const auto* x = reinterpret_cast<const typename T::Tile::X*>(prepared);
  cpu::Streams streams = chunk;
  T waiting[cpu::kStreams][kPasses];
  for (int b = 0; b < blocks; ++b, streams.position += kPackedBytes<F>) {
    TQ_UNROLL for (int turn = 0; turn < T::kCount; ++turn) {  // which makes the shifts constant
      const uint8_t* block = streams.first + streams.position;
      uintptr_t ahead =
          stream_address(streams, streams.position + turn * kTurnBytes + kPrefetchBytes<F>);
      TQ_NO_UNROLL for (int s = 0; s < streams.count; ++s) {
        prefetch_bytes<kTurnBytes>(ahead);
        F32* totals = reinterpret_cast<F32*>(sums + s * streams.rows);
        TQ_NO_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
          const int v = pass * T::kVectors;
          waiting[s][pass].take(turn, {block, v * kLanes}, x + b, totals + v);
        }
        block += streams.stride, ahead += streams.stride;
      }
    }
  }
}

}  // namespace tq::TQ_ISA
