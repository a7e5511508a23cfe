// A block's share of a product, and each warp's share of that.
//
// The steps of a block's strips, within one panel, are laid end to end and cut into equal lengths,
// one for each warp. So warps have equal work, whatever the shape, and read memory in order:
//
//   strip   0 0 0 0 0 1 1 1 1 1 2 2 2 2 2
//   warp    0 0 0 0 1 1 1 1 2 2 2 2 3 3 3
#pragma once

#include "cuda/linear/decode/shared.cuh"

namespace tq::cuda::decode {

struct Strip {
  int part;
  int index;     // in the part's matrix
  int y_column;  // of the part's first row
  // Whether the block's strip before it is its neighbour in memory, and how many after it may be.
  bool follows_on;
  int following;
};

class Share {
 public:
  __device__ explicit Share(const Product& p)
      : p_(p), warp_(ptx::shuffle(threadIdx.x / kWarpSize, 0)) {  // so it is known to be uniform
    const unsigned block = blockIdx.x % p.plan.blocks;
    const unsigned each = p.plan.units / p.plan.blocks, longer = p.plan.units % p.plan.blocks;
    first_unit_ = block * each + min(block, longer);
    units_ = each + (block < longer);
    warp_steps_ = ceil_div(strips() * p.plan.panel_steps, kWarps);
  }

  __device__ int warp() const { return warp_; }
  __device__ int units() const { return units_; }
  // If gated, those of gate come first, then those of up.
  __device__ int strips() const { return p_.results.is_gated ? 2 * units_ : units_; }

  __device__ Strip strip(int strip) const {
    if (p_.results.is_gated) {
      const int part = strip >= units_, unit = strip - part * units_;
      return {part, first_unit_ + unit, 0, unit > 0, units_ - 1 - unit};
    }
    int part = 0, index = first_unit_ + strip, y_column = 0;
    for (; index >= p_.parts[part].strips(); ++part) {
      index -= p_.parts[part].strips();
      y_column += p_.parts[part].rows;
    }
    return {part, index, y_column, index > 0, p_.parts[part].strips() - 1 - index};
  }

  // A lane notes each of the warp's runs. Gives their count.
  __device__ int note_runs(int matrix) const {
    const int steps = p_.plan.panel_steps, begin = warp_ * warp_steps_;
    const int end = min(begin + warp_steps_, strips() * steps), last = (end - 1) / steps;
    const int lane = threadIdx.x % kWarpSize, index = begin / steps + lane;
    if (index <= last) {
      const Strip s = strip(index);
      const Part& part = p_.parts[s.part];
      const bool is_whole = p_.plan.panels == 1;
      const int following = is_whole ? min(s.following, last - index) : 0;
      const int tiles_left_out =
          max(p_.column_tiles() - (end - (index + following) * steps) * kStepTiles, 0);
      notes().runs[warp_][lane] = {
          .strip = part.packed + matrix * part.matrix_bytes + s.index * part.strip_bytes,
          .first = max(begin - index * steps, 0),
          .end = min(end - index * steps, steps),
          .bytes = part.bytes,
          .format = part.format,
          .sums = warp_ + index,
          .decoder = part.decoder,
          .bytes_to_follow =
              following ? following * int(part.strip_bytes) - tiles_left_out * part.bytes.body : 0,
          .begins_stretch = lane == 0 || !is_whole || !s.follows_on};
    }
    ptx::sync_warp();
    return max(last + 1 - begin / steps, 0);
  }

  __device__ void note_strip(int index) const {
    const Strip s = strip(index);
    const int steps = p_.plan.panel_steps, row = s.index * kTileRows;
    notes().strips[index] = {index + index * steps / warp_steps_,
                             index + ((index + 1) * steps - 1) / warp_steps_, s.y_column + row,
                             p_.parts[s.part].rows - row};
  }

 private:
  const Product& p_;
  int warp_, first_unit_, units_, warp_steps_;
};

}  // namespace tq::cuda::decode
