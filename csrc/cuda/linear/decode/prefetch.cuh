// Keeps memory busy, within a kernel and from one to the next. It does nothing below sm90.
//
// Each warp has weights on their way to L2 some way ahead of its loads. The first are asked for
// before the wait for the kernel ahead: that is safe even if that kernel writes them, and L2 holds
// more than registers would. A warp that has asked for its last lets the next kernel start, whose
// first weights then travel while this one drains.
#pragma once

#include "cuda/linear/decode/shared.cuh"

namespace tq::cuda::decode {

class Prefetcher {
  // For all warps of an H100 that is 13 MB, a quarter of L2, and lasts memory 4 microseconds.
  static constexpr int kLeadBytes = 6144;

 public:
  // Before the warp takes the run. A lead that `was_sent` is not sent again.
  __device__ void begin(const Run& run, const RunTiles& tiles, bool was_sent) {
    if (ptx::level() < Level::sm90) return;
    if (run.begins_stretch) {
      next_ = tiles.bodies, left_ = tiles.count * run.bytes.body + run.bytes_to_follow;
      advance(kLeadBytes, !was_sent);
    }
    if (!was_sent) send(tiles.headers, tiles.count / kTilesInHeader * run.bytes.header);
  }

  // As the warp loads so many bytes.
  __device__ void keep_ahead(int bytes) {
    if (ptx::level() < Level::sm90) return;
    advance(bytes, true);
    if (left_ == 0) ptx::let_next_kernel_start();
  }

 private:
  __device__ static void send(const uint8_t* start, int bytes) {
    if (bytes > 0 && lane_index() == 0) ptx::prefetch_to_l2(start, bytes);
  }

  __device__ void advance(int most, bool sends) {
    const int bytes = min(most, left_);
    if (sends) send(next_, bytes);
    next_ += bytes, left_ -= bytes;
  }

  const uint8_t* next_ = nullptr;
  int left_ = 0;
};

}  // namespace tq::cuda::decode
