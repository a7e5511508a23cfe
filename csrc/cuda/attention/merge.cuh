// Merges what the splits of the keys leave, and rotates the output, within attention's launch.
//
// The last block of every kFanIn splits to arrive merges those, and the last of these merges their
// results. So no block reads more than a few batches, and the order of the sums is fixed whichever
// blocks do the work.
#pragma once

#include "cuda/attention/exchange.cuh"
#include "cuda/attention/work.cuh"

namespace tq::cuda::attention {

// Four columns of a row, over some of its keys.
struct Partial {
  Softmax softmax;
  float4 sum = {};

  __device__ static Partial load(const float* at, int column) {
    const float2 head = *reinterpret_cast<const float2*>(at);
    return {{head.x, head.y}, *reinterpret_cast<const float4*>(at + 4 + column)};
  }

  __device__ void store(const Arguments& a, int64_t row, int slot, int column) const {
    float* at = a.partial(row, slot);
    if (column == 0) *reinterpret_cast<float2*>(at) = {softmax.maximum, softmax.total};
    *reinterpret_cast<float4*>(at + 4 + column) = sum;
  }

  __device__ void absorb(const Partial& other) {
    const float2 f = softmax.absorb(other.softmax);
    const float4 theirs = other.sum;
    sum = {sum.x * f.x + theirs.x * f.y, sum.y * f.x + theirs.y * f.y, sum.z * f.x + theirs.z * f.y,
           sum.w * f.x + theirs.w * f.y};
  }

  // With all keys absorbed, gives the output. Writes the logsumexp unless that is null.
  __device__ float4 finish(const Arguments& a, int head, float* logsumexp) {
    const float factor = softmax.finish(a, head, logsumexp);
    return {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  }
};

__device__ inline void store_output(const Arguments& a, int64_t row, int column, float4 y) {
  store_two(a.output, a.dtype, row, column, a.value.dim, {y.x, y.y});
  store_two(a.output, a.dtype, row, column + 2, a.value.dim, {y.z, y.w});
}

// The loads of a batch are in flight together.
__device__ inline Partial merged(const Arguments& a, int64_t row, int first, int count,
                                 int column) {
  constexpr int kBatch = 8;
  Partial all;
#pragma unroll 1
  for (int done = 0; done < count; done += kBatch) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      batch[i] = Partial::load(a.partial(row, first + min(done + i, count - 1)), column);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (done + i < count) all.absorb(batch[i]);
    }
  }
  return all;
}

// A block's part in the merge. The slots of a row's partials, and likewise the counters of a
// block's rows, are those of the splits or groups and then those of the level above.
class Merger {
 public:
  __device__ Merger(const Arguments& a, const Work& work) : a_(a), work_(work) {}

  // Best called where the block waits for memory anyway.
  __device__ void prepare() const {
    // A group of one block does not count, and so would leave its counter claimed.
    const int group = work_.split / kFanIn;
    if (work_.splits - group * kFanIn > 1) a_.arrivals.claim(counter(group));
    if (work_.splits > kFanIn) a_.arrivals.claim(counter(a_.split_groups()));
  }

  // For all threads, once they have written their partials. It takes over the shared memory.
  __device__ void merge() const {
    if (!work_.leaves_partials(a_)) return;
    const int group = work_.split / kFanIn;
    int first = group * kFanIn, count = min(kFanIn, work_.splits - first), place = group;
#pragma unroll 1
    for (bool is_final = work_.splits <= kFanIn;; is_final = true) {
      if (!a_.arrivals.is_last(counter(place), count)) return;
      merge_slots(first, count, is_final ? -1 : a_.splits + group);
      if (is_final) return;
      first = a_.splits, count = ceil_div(work_.splits, kFanIn), place = a_.split_groups();
    }
  }

 private:
  __device__ int64_t counter(int place) const {
    return int64_t{blockIdx.x % a_.split_blocks()} * (a_.split_groups() + 1) + place;
  }

  // Into slot `target`, or if that is negative, into the output.
  __device__ void merge_slots(int first, int count, int target) const {
    const unsigned fours = ceil_div(a_.value.dim, 4), items = work_.rows * fours;
    Exchange exchange(kChunkBytes);  // after the word of `is_last`
#pragma unroll 1
    for (unsigned done = 0; done < items; done += blockDim.x) {
      const unsigned item = done + threadIdx.x;
      const int block_row = item / fours, column = item % fours * 4;
      const int64_t row = work_.output_row(a_, block_row);
      const bool exists = item < items;
      Partial all = merged(a_, row, first, exists ? count : 0, column);
      if (target >= 0) {
        if (exists) all.store(a_, row, target, column);
        continue;
      }
      float* logsumexp = exists && column == 0 ? a_.logsumexp + row : nullptr;
      const float4 y = exchange.rotated(all.finish(a_, work_.head(a_, block_row), logsumexp),
                                        a_.output_rotation);
      if (exists) store_output(a_, row, column, y);
    }
  }

  const Arguments& a_;
  const Work& work_;
};

}  // namespace tq::cuda::attention
