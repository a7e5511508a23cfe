// Tells a block whether it is the last of several to end its part, so that it can go on with what
// they all wrote, in the same launch.
//
// The counter lies in the call's own scratch memory, so streams and graphs share none, and nothing
// clears it beforehand. Its high bits hold a tag that each launch draws:
//
//   anything --claim--> tag, 0 --arrive--> tag, 1 --> ... --the last arrives--> 0
//
// So it counts only once it has been claimed, and is unclaimed again when a graph replays the
// launch with the same tag. What the memory held before passes for a tag once in 2^51 times.
#pragma once

#include <atomic>

#include "cuda/ptx.cuh"
#include "cuda/scratch.h"

namespace tq::cuda {

class Arrivals {
  static constexpr uint64_t kCountMask = (1 << 12) - 1;

 public:
  static constexpr int kMostBlocks = kCountMask;

  Arrivals() = default;

  // For one launch. Its kernel may use them once it has followed the earlier ones.
  Arrivals(Scratch& scratch, int64_t counters)
      : words_(scratch.take<uint64_t>(counters)), tag_(draw_tag()) {}

  // Each block calls this before it arrives, or before it lets another arrive in its place; best
  // where it has to wait for memory anyway. A swap that fails has lost to another block's.
  __device__ void claim(int64_t counter) const {
    if (threadIdx.x != 0) return;
    const uint64_t seen = ptx::load_current(words_ + counter);
    if ((seen & ~kCountMask) != tag_) ptx::swap_if_equal(words_ + counter, seen, tag_);
  }

  // For all threads of a block. If true, they can read all that the other blocks wrote before they
  // arrived. Shared memory is then free, but for the first word. One block alone needs no counter.
  __device__ bool is_last(int64_t counter, int blocks) const {
    ptx::sync_block();  // the block has written its part
    if (blocks == 1) return true;
    int* is_last = reinterpret_cast<int*>(ptx::shared_memory());
    if (threadIdx.x == 0) {
      *is_last = ptx::count_in_order(words_ + counter) == tag_ + blocks - 1;
      if (*is_last) words_[counter] = 0;
    }
    ptx::sync_block();
    return *is_last;
  }

 private:
  // A Weyl sequence: no two launches in a long while get the same, and none looks like data.
  static uint64_t draw_tag() {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15, kNotZero = kCountMask + 1;
    static std::atomic<uint64_t> launches;
    return (++launches * kGoldenRatio & ~kCountMask) | kNotZero;
  }

  uint64_t* words_ = nullptr;
  uint64_t tag_ = 0;
};

}  // namespace tq::cuda
