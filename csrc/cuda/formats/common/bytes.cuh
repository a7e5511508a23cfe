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

// Two of the power of two of type T whose last place is 1. A code put at the bottom of its mantissa
// becomes an exact integer when that is subtracted.
inline constexpr uint32_t kBoth = 0x00010001;
template <DType T>
inline constexpr uint32_t kPowers = (T == DType::f16 ? 0x6400 : 0x4300) * kBoth;

// The int8 in bytes 0 and 2, as two integers of type T.
template <DType T>
__device__ uint32_t signed_pair(uint32_t bytes) {
  if constexpr (T == DType::f16) {
    constexpr uint32_t kBias = kPowers<T> + 0x80 * kBoth;
    return ptx::subtract_pair<T>(ptx::mask_xor(bytes, 0xff * kBoth, kBias), kBias);
  } else {  // BF16 has room for seven bits; the sign bit doubles the power that is subtracted
    return ptx::subtract_pair<T>(ptx::mask_xor(bytes, 0x7f * kBoth, kPowers<T>),
                                 ptx::mask_xor(bytes, 0x80 * kBoth, kPowers<T>));
  }
}

}  // namespace tq::cuda::ggml
