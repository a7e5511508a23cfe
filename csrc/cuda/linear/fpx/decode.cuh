// Turns FPx codes into FP16 or BF16 in registers, two at a time and exactly.
//
// A code's sign, exponent and mantissa are copied into those fields of the 16-bit type. Subnormals
// and zero stay what they are, and every value is too small by the same factor, 2 to the
// difference of the two exponent biases. FP16 leaves that factor to the FP32 epilogue. In BF16 it
// is about 2^124 and products would underflow, so one exact multiply removes it before the MMA.
//
// The split between exponent and mantissa only changes constants, so one kernel serves all formats
// of a width.
#pragma once

#include "cuda/linear/fpx/tile.cuh"
#include "cuda/ptx.cuh"

namespace tq::cuda::fpx {

struct Decoder {
  uint32_t shift_factor;  // a multiply shifts on the FMA pipe, and the logic pipe is the busier
  uint32_t field_mask;
  uint32_t bf16_factor;
  float correction;  // what decoded values are still to be multiplied by

  // To BF16 for that `type`, and else to FP16. That of a GGML format corrects nothing.
  static Decoder of(const Format& format, DType type) {
    if (!format.is_fpx()) return {.correction = 1};
    const bool bf16 = type == DType::bf16;
    const int mantissa_bits = bf16 ? 7 : 10, bias_gap = (bf16 ? 127 : 15) - format.exponent_bias();
    const uint32_t magnitude = (1u << (format.block_bits - 1)) - 1;
    constexpr uint32_t kBothHalves = 0x00010001;
    // In its byte, a code's exponent begins at bit 7 - exponent_bits.
    return {1u << (mantissa_bits - (7 - format.exponent_bits)),
            (0x8000 | magnitude << (mantissa_bits - format.mantissa_bits)) * kBothHalves,
            bf16 ? ((127 + bias_gap) << 7) * kBothHalves : 0, bf16 ? 1.0f : float(1 << bias_gap)};
  }

  // The codes in bytes 2 * which and 2 * which + 1. Each is widened with copies of its sign, so
  // that one copy is still at the top after the shift.
  template <DType T>
  __device__ uint32_t pair(uint32_t word, int which) const {
    const uint32_t fields = ptx::permute(word, which ? 0xb3a2 : 0x9180) * shift_factor & field_mask;
    return T == DType::bf16 ? ptx::multiply_bf16x2(fields, bf16_factor) : fields;
  }

  // For a decoder of f16: the true values of the same two codes.
  __device__ float2 values(uint32_t word, int which) const {
    const uint32_t halves = pair<DType::f16>(word, which);
    return {ptx::f16_to_float(halves & 0xffff) * correction,
            ptx::f16_to_float(halves >> 16) * correction};
  }
};

}  // namespace tq::cuda::fpx
