// Writes a block's fields in order, one block a lane.
#pragma once

#include "cpu/quantize/kernels/lanes.h"

namespace tq::TQ_ISA::quantize {

// Only the low eight bits of each lane are stored in the end.
class ByteWriter {
 public:
  explicit ByteWriter(Ints* bytes) : next_(bytes) {}

  void byte(Ints value) { *next_++ = value; }

  void half(Floats value) {
    const Ints bits = half_bits(value);
    byte(bits);
    byte(bits >> 8);
  }

  // Bits [shift, shift + Width) of each of `count` codes. GGML fills a run of `Run` bytes with the
  // first `Run` codes in the lowest bits, the next `Run` above them, and so on until it is full:
  //   byte i of a run = code[i] | code[Run + i] << Width | code[2 * Run + i] << 2 * Width | ...
  template <int Width, int Run>
  void fields(const Ints* codes, int count, int shift = 0) {
    constexpr int kPerByte = 8 / Width, kMask = (1 << Width) - 1;
    for (int start = 0; start < count; start += Run * kPerByte) {
      for (int i = 0; i < Run; ++i) {
        Ints value{};
        for (int j = 0; j < kPerByte; ++j) {
          value |= ((codes[start + j * Run + i] >> shift) & kMask) << (j * Width);
        }
        byte(value);
      }
    }
  }

 private:
  Ints* next_;
};

}  // namespace tq::TQ_ISA::quantize
