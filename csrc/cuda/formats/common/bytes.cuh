// Steps on four codes at once, which weights and KV rows share.
#pragma once

#include "cuda/formats/common/layout.h"
#include "cuda/ptx.cuh"

namespace tq::cuda::ggml {

// The table's bytes for the four low nibbles of `codes`, and for the four high ones. A permute
// picks among eight bytes, so each half of the table takes one, and a third chooses between them.
__device__ inline uint2 look_up(const Table& table, uint32_t codes) {
  const uint32_t within = codes & 0x77777777,
                 which = ptx::mask_xor(codes >> 1, 0x44444444, 0x32103210);
  const auto four = [&](int shift) {
    return ptx::permute(ptx::permute(table.words[0], table.words[1], within >> shift),
                        ptx::permute(table.words[2], table.words[3], within >> shift),
                        which >> shift);
  };
  return {four(0), four(16)};
}

}  // namespace tq::cuda::ggml
