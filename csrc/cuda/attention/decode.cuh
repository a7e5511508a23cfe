// Decodes a stored row of keys or values, a run of 32 numbers in each thread, exactly.
#pragma once

#include "cuda/attention/formats.h"
#include "cuda/elements.cuh"
#include "cuda/formats/common/bytes.cuh"

namespace tq::cuda::attention {

enum class Memory { shared, global };

// Words from any address: blocks are 18 to 34 bytes long. In shared memory it reads the word after.
template <Memory Where, int Count>
__device__ void load_unaligned(uint32_t (&words)[Count], const uint8_t* source) {
  const int skipped = reinterpret_cast<uintptr_t>(source) % 4;
  const uint32_t* aligned = reinterpret_cast<const uint32_t*>(source - skipped);
  uint32_t last = 0;
  if constexpr (Where == Memory::shared) {
    last = aligned[Count];
  } else {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (i < skipped) last |= uint32_t{source[4 * Count - skipped + i]} << 8 * i;
    }
  }
#pragma unroll
  for (int i = 0; i < Count; ++i)
    words[i] = ptx::shift_right(aligned[i], i + 1 < Count ? aligned[i + 1] : last, 8 * skipped);
}

// A block of any format, with a byte for each code.
template <Memory Where>
class BlockCodes {
 public:
  __device__ BlockCodes(const RowFormat& format, const uint8_t* block) {
    uint32_t head[1];
    load_unaligned<Where>(head, block);
    scale_ = ptx::f16_to_float(head[0]);
    offset_ = format.has_offset ? ptx::f16_to_float(head[0] >> 16) : 0;
    start_ = -(kPower + format.zero) * scale_;
    if (format.code_bits == 8) {
      load_unaligned<Where>(bytes_, block + format.codes_at);
#pragma unroll
      for (uint32_t& word : bytes_) word ^= kSigns;
    } else {
      load_nibbles(format, block);
    }
  }

  // Without the offset. A byte is put into the mantissa of a power of two; the product with the
  // scale is exact within the FMA, and `start_` is short enough to be exact itself.
  __device__ float scaled(int index) const {
    return fmaf(__uint_as_float(ptx::permute(bytes_[index / 4], __float_as_uint(kPower),
                                             0x7604 | index % 4 << 4)),
                scale_, start_);
  }
  __device__ float offset() const { return offset_; }

 private:
  static constexpr float kPower = 32768;
  static constexpr uint32_t kSigns = 0x80808080;

  __device__ void load_nibbles(const RowFormat& format, const uint8_t* block) {
    uint32_t nibbles[4];
    load_unaligned<Where>(nibbles, block + format.codes_at);
    if (format.has_table) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        constexpr ggml::Table table = ggml::layout<kTableFormat>().table;
        const uint2 found = ggml::look_up(table, nibbles[i]);
        bytes_[i] = ptx::permute(found.x, found.y, 0x6420) ^ kSigns;
        bytes_[4 + i] = ptx::permute(found.x, found.y, 0x7531) ^ kSigns;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes_[i] = nibbles[i % 4] >> i / 4 * 4 & 0x0f0f0f0f;
    if (format.code_bits == 4) return;
    uint32_t high[1];
    load_unaligned<Where>(high, block + format.high_bits_at);
    // The product has four copies of a nibble, seven bits apart: one bit of each is a byte's fifth.
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes_[i] |= (high[0] >> 4 * i & 15) * 0x02040810 & 0x10101010;
  }

  uint32_t bytes_[8];
  float scale_, offset_, start_;
};

// Calls sink(i, numbers) for the four eights in run `run` of a row in global memory. Numbers past
// the row's end, and those of a null row, are zeros.
template <class Sink>
__device__ void decode_run(const RowFormat& format, const uint8_t* row, int run, Sink sink) {
  const int left = row ? format.dim - run * kKvBlock : 0;
  float numbers[8];
  if (format.is_quantized && left > 0) {
    const BlockCodes<Memory::global> block(format, row + run * format.run_bytes);
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
#pragma unroll
      for (int i = 0; i < 8; ++i) numbers[i] = block.scaled(8 * eight + i) + block.offset();
      sink(eight, numbers);
    }
    return;
  }
#pragma unroll 1
  for (int eight = 0; eight < 4; ++eight) {
    const int first = run * kKvBlock + 8 * eight;
    if (format.dtype == DType::f32 && 8 * eight + 8 <= left &&
        reinterpret_cast<uintptr_t>(row) % 16 == 0) {
      const float4* source = reinterpret_cast<const float4*>(row) + first / 4;
      const float4 low = source[0], high = source[1];
      numbers[0] = low.x, numbers[1] = low.y, numbers[2] = low.z, numbers[3] = low.w;
      numbers[4] = high.x, numbers[5] = high.y, numbers[6] = high.z, numbers[7] = high.w;
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        numbers[i] = 8 * eight + i < left ? load_float(row, format.dtype, first + i) : 0;
    }
    sink(eight, numbers);
  }
}

}  // namespace tq::cuda::attention
