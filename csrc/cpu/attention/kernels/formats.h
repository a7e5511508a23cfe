// How 32 numbers of each KV format become floats. Every one is exact.
#pragma once

#include "cpu/attention/kernels/lanes.h"
#include "cpu/formats/common/scheme.h"

namespace tq::TQ_ISA::attention {

using Floats32 = F32[kBlockVectors];

template <DType kType>
struct FloatFormat {
  static constexpr DType kDType = kType;
  static constexpr bool kIsBytes = false;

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

// | scale | offset, if any | 32 fifth bits, if any | 32 nibbles or signed bytes |
template <FormatId kId>
struct BlockFormat {
  using F = Described<kId>;
  static constexpr bool kIsBytes = F::kCodeBits == 8;

  static TQ_INLINE void unpack(const uint8_t* block, Floats32& out) {
    const F32 scale = half_at(block);
    if constexpr (kIsBytes) {
      unpack_unscaled(block, out);
      TQ_UNROLL for (int i = 0; i < kBlockVectors; ++i) out[i] *= scale;
    } else {
      constexpr float kLowest = F::kHasTable ? -128 : F::kLow;  // what a code of 0 stands for
      const F32 offset = F::kHasOffset ? half_at(block + 2) : scale * kLowest;
      unpack_codes(unsigned_codes(block), scale, offset, out);
    }
  }

  // If kIsBytes.
  static TQ_INLINE void unpack_unscaled(const uint8_t* block, Floats32& out) {
    TQ_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
      out[i] = convert<F32>(widen_signed(block + F::kCodesAt, i));
    }
  }

 private:
  static TQ_INLINE Codes unsigned_codes(const uint8_t* block) {
    const Codes low = nibbles(block + F::kCodesAt);
    if constexpr (F::kHasTable) {
      static constexpr ByteTable kTable = table_of([](int i) { return F::level(i) + 128; });
      return mapped(low, kTable.bytes);
    }
    return F::kCodeBits == 5 ? with_fifth_bits(low, block + F::kFifthBitsAt) : low;
  }
};

}  // namespace tq::TQ_ISA::attention
