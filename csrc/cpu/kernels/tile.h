// What the int8 and float kernels share: loops over a register tile, and prefetching.
#pragma once

#include "cpu/kernels/block.h"

namespace tq::TQ_ISA {

inline constexpr int kPanelVectors = kPanelRows / kLanes;
inline constexpr int kTileRows = kTileVectors * kLanes;
inline constexpr int kTilePanels = kTileRows / kPanelRows;
static_assert(kTileRows % kPanelRows == 0 && kTilePanels <= cpu::kMaxTilePanels);

// Calls visit<n>() for n from 1 to kCount.
template <int kCount, class Visit>
constexpr void for_each_count(Visit visit) {
  if constexpr (kCount > 0) {
    for_each_count<kCount - 1>(visit);
    visit.template operator()<kCount>();
  }
}

// Calls visit(token, vector) over a tile, unrolled so that the tile can live in registers.
template <class V, int kTokens, int kVectors, class Visit>
TQ_INLINE void for_each_sum(const V (&)[kTokens][kVectors], Visit visit) {
  TQ_UNROLL for (int t = 0; t < kTokens; ++t) {
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) visit(t, v);
  }
}

template <class Tile>
TQ_INLINE void load_sums(const float* sums, Tile& tile) {
  for_each_sum(tile, [&](int t, int v) TQ_INLINE_LAMBDA {
    tile[t][v] = load<F32>(sums + t * kTileRows + v * kLanes);
  });
}

template <class Tile>
TQ_INLINE void store_sums(float* sums, const Tile& tile) {
  for_each_sum(tile, [&](int t, int v) TQ_INLINE_LAMBDA {
    store(sums + t * kTileRows + v * kLanes, tile[t][v]);
  });
}

// The bytes of one block of a panel.
template <class F>
inline constexpr int kPackedBytes = cpu::block_bytes(format_of(F::kId)) * kPanelRows;

// Vector `v` of a tile, in block `index` of a chunk.
template <class F>
TQ_INLINE Block tile_block(const uint8_t* const* panels, int index, int v) {
  return {panels[v / kPanelVectors] + index * kPackedBytes<F>, v % kPanelVectors * kLanes};
}

// A decode kernel calls this kParts times a block, counting `part` up from zero over all blocks.
template <class F, int kParts>
TQ_INLINE void prefetch_part(cpu::Streams ahead, unsigned part) {
  constexpr int kBytes = kPackedBytes<F> / kParts;
  const uintptr_t start =
      ahead.address + part % cpu::kStreams * ahead.stride + part / cpu::kStreams * kBytes;
  TQ_UNROLL for (int i = 0; i < kBytes; i += 64) prefetch(start + i);
}

// Keeps a Lookahead in registers for the length of a kernel.
class Fetcher {
 public:
  TQ_INLINE explicit Fetcher(cpu::Lookahead& ahead) : original_(ahead), ahead_(ahead) {}
  TQ_INLINE ~Fetcher() { original_.address = ahead_.address; }

  TQ_INLINE void advance() {
    TQ_NO_UNROLL for (int i = 0; i < ahead_.lines; ++i, ahead_.address += 64) {
      TQ_UNROLL for (int p = 0; p < kTilePanels; ++p) {
        prefetch(ahead_.address + p * ahead_.panel_bytes);
      }
    }
  }

 private:
  cpu::Lookahead& original_;
  cpu::Lookahead ahead_;
};

}  // namespace tq::TQ_ISA
