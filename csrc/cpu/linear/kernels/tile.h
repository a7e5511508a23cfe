// What the int8 and float kernels share: loops over a register tile, and prefetching.
#pragma once

#include "cpu/formats/common/block.h"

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

// The bytes of one block of a panel.
template <class F>
inline constexpr int kPackedBytes = cpu::block_bytes(format_of(F::kId)) * kPanelRows;

// Vector `v` of a tile, in block `index` of a chunk.
template <class F>
TQ_INLINE Block tile_block(const uint8_t* const* panels, int index, int v) {
  return {panels[v / kPanelVectors] + index * kPackedBytes<F>, v % kPanelVectors * kLanes};
}

// The address `offset` bytes into the first stream. Past its end, a stream goes on in the one that
// will take its place.
TQ_INLINE uintptr_t stream_address(const cpu::Streams& streams, int64_t offset) {
  const int64_t skipped = offset < streams.stride ? 0 : streams.count - 1;
  return reinterpret_cast<uintptr_t>(streams.first) + offset + skipped * streams.stride;
}

template <int kBytes>
TQ_INLINE void prefetch_bytes(uintptr_t start) {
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
