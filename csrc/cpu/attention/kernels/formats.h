// How 32 numbers of each KV format become floats. Every one is exact.
#pragma once

#include "cpu/attention/kernels/lanes.h"
#include "cpu/formats/iq4_nl.h"

namespace tq::TQ_ISA::attention {

using Floats32 = F32[kBlockVectors];

template <DType kType>
struct FloatFormat {
  static constexpr DType kDType = kType;

  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    TQ_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      out[i] = load_floats<kType>(block + i * kLanes * kSize<kType>, kLanes);
    }
  }
};

TQ_INLINE F32 half_at(const uint8_t* source) {
  return from_halves(Shorts{} + load<uint16_t>(source));
}

// out = codes * scale + offset
TQ_INLINE void unpack_codes(Codes codes, F32 scale, F32 offset, Floats32& out) {
  TQ_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
    out[i] = fma(convert<F32>(widen_codes(codes, i)), scale, offset);
  }
}

// out = (codes - zero) * scale
TQ_INLINE void unpack_centered(Codes codes, F32 scale, float zero, Floats32& out) {
  unpack_codes(codes, scale, scale * -zero, out);
}

namespace formats {

using f32 = FloatFormat<DType::f32>;
using f16 = FloatFormat<DType::f16>;
using bf16 = FloatFormat<DType::bf16>;

// | scale: FP16 | 32 signed bytes |
struct q8_0 {
  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    const F32 scale = half_at(block);
    TQ_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      out[i] = convert<F32>(widen_signed(block + 2, i)) * scale;
    }
  }
};

// | scale | 32 nibbles |
struct q4_0 {
  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    unpack_centered(nibbles(block + 2), half_at(block), 8, out);
  }
};

// | scale | offset | 32 nibbles |
struct q4_1 {
  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    unpack_codes(nibbles(block + 4), half_at(block), half_at(block + 2), out);
  }
};

// | scale | 32 fifth bits | 32 nibbles |
struct q5_0 {
  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    unpack_centered(with_fifth_bits(nibbles(block + 6), block + 2), half_at(block), 16, out);
  }
};

// | scale | offset | 32 fifth bits | 32 nibbles |
struct q5_1 {
  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    const Codes codes = with_fifth_bits(nibbles(block + 8), block + 4);
    unpack_codes(codes, half_at(block), half_at(block + 2), out);
  }
};

// The levels of iq4_nl plus 128, as unsigned bytes.
inline constexpr struct Iq4Table {
  int8_t levels[16];
  constexpr Iq4Table() : levels{} {
    for (int i = 0; i < 16; ++i) levels[i] = static_cast<int8_t>(kIq4Values[i] + 128);
  }
} kIq4Table;

// | scale | 32 nibbles, which index a table |
struct iq4_nl {
  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    unpack_centered(mapped(nibbles(block + 2), kIq4Table.levels), half_at(block), 128, out);
  }
};

}  // namespace formats
}  // namespace tq::TQ_ISA::attention
