// Quantizes rows to the blocks of TQ_ENCODER. Half a simdgroup takes a block: its lanes search for
// the scale together, and lane i then stores the codes of numbers i and i + 16.
//
// A block with a number that does not fit is stored as zeros, with a NaN for its scale.
#include "attention/fit.h"
#include "attention/write.h"

// Numbers up to `reach` times the largest FP16 fit.
#define TQ_ENCODING(bits, has_offset, reach)                \
  static constant constexpr uint kBits = (bits);            \
  static constant constexpr bool kHasOffset = (has_offset); \
  static constant constexpr uint kReach = (reach)

struct EncodeQ8_0 {
  TQ_ENCODING(8, false, 127);
  typedef IntegerGrid<-127, 127> Grid;
  static TQ_INLINE Fit fit(const thread float* x, uint lane) {
    return fit_scale<Grid>(x, lane, Sweep{0.0f, 0.0f, 0}, Sweep{127.0f, -0.7f, 6});
  }
};

struct EncodeQ4_0 {
  TQ_ENCODING(4, false, 8);
  typedef IntegerGrid<-8, 7> Grid;
  static TQ_INLINE Fit fit(const thread float* x, uint lane) {
    return fit_scale<Grid>(x, lane, Sweep{-7.0f, -0.25f, 8}, Sweep{7.0f, 0.4f, 2});
  }
};

struct EncodeQ5_0 {
  TQ_ENCODING(5, false, 16);
  typedef IntegerGrid<-16, 15> Grid;
  static TQ_INLINE Fit fit(const thread float* x, uint lane) {
    return fit_scale<Grid>(x, lane, Sweep{-14.5f, -0.25f, 10}, Sweep{1.0f, 0.0f, 0});
  }
};

struct EncodeIQ4_NL {
  TQ_ENCODING(4, false, 127);
  typedef Iq4Grid Grid;
  static TQ_INLINE Fit fit(const thread float* x, uint lane) {
    return fit_scale<Grid>(x, lane, Sweep{-103.0f, -6.0f, 8}, Sweep{95.0f, 6.0f, 7});
  }
};

template <uint kCodeBits>
struct EncodeAffine {
  TQ_ENCODING(kCodeBits, true, 1);
  typedef IntegerGrid<0, (1 << kCodeBits) - 1> Grid;
  static TQ_INLINE Fit fit(const thread float* x, uint lane) {
    return fit_affine<(1 << kCodeBits) - 1>(x, lane);
  }
};
typedef EncodeAffine<4> EncodeQ4_1;
typedef EncodeAffine<5> EncodeQ5_1;

typedef TQ_ENCODER Encoder;

// A block is its scale, its offset if any, its fifth bits if any, and then the rest of the codes.
constant constexpr uint kFifthBitsAt = Encoder::kHasOffset ? 4 : 2;
constant constexpr uint kCodesAt = kFifthBitsAt + (Encoder::kBits == 5 ? 4 : 0);
constant constexpr uint kBlockBytes = kFifthBitsAt + 4 * Encoder::kBits;

TQ_INLINE ushort finite_half_bits(float value) {
  return half_bits(min(max(value, -kLargestHalf), float(kLargestHalf)));
}

// Byte by byte, so that a cache needs no alignment.
TQ_INLINE void store_bytes(device uchar* field, uint value, uint count, uint lane) {
  if (lane < count) field[lane] = uchar(value >> (8 * lane));
}

kernel void tq_write_blocks(const device uchar* source [[buffer(0)]],
                            const device uchar* slots [[buffer(1)]],
                            device uchar* target [[buffer(2)]], constant Writing& job [[buffer(3)]],
                            uint3 position [[thread_position_in_grid]]) {
  const uint row = position.y, lane = position.x % kSearchLanes, blocks = uint(job.columns) / 32;
  const long row_at = target_offset(job, slots, row);
  if (row_at < 0) return;
  const uint index = position.x / kSearchLanes, first = 32 * min(index, blocks - 1);
  const device uchar* numbers = source + row_offset(job.source, row);

  float x[32];
  bool fits = true;
  TQ_UNROLL for (uint i = 0; i < 32; ++i) {
    x[i] = load_float(numbers, first + i, job.source_type);
    fits = fits && abs(x[i]) <= kLargestHalf * float(Encoder::kReach);
  }
  TQ_UNROLL for (uint i = 0; i < 32; ++i) x[i] = fits ? x[i] : 0.0f;
  const Fit fit = Encoder::fit(x, lane);
  const ushort scale = finite_half_bits(fit.scale), offset = finite_half_bits(fit.offset);

  uint codes[2];
  TQ_UNROLL for (uint i = 0; i < 2; ++i) {
    const float number = fits ? load_float(numbers, first + lane + 16 * i, job.source_type) : 0.0f;
    codes[i] =
        Encoder::Grid::code((number - widen_half(offset)) * inverse_or_zero(widen_half(scale)));
  }
  uint fifth_bits = (codes[0] >> 4 | codes[1] >> 4 << 16) << lane;
  TQ_UNROLL for (uint apart = 1; apart < kSearchLanes; apart *= 2) {
    if (Encoder::kBits == 5) fifth_bits |= simd_shuffle_xor(fifth_bits, ushort(apart));
  }

  if (index >= blocks) return;
  device uchar* block = target + row_at + index * kBlockBytes;
  store_bytes(block, fits ? uint(scale) : 0x7e00u, 2, lane);
  if (Encoder::kHasOffset) store_bytes(block + 2, uint(offset), 2, lane);
  if (Encoder::kBits == 5) store_bytes(block + kFifthBitsAt, fifth_bits, 4, lane);
  if (Encoder::kBits == 8) {
    block[kCodesAt + lane] = uchar(codes[0] - 127u);
    block[kCodesAt + lane + 16] = uchar(codes[1] - 127u);
  } else {
    block[kCodesAt + lane] = uchar((codes[0] & 15u) | codes[1] << 4);
  }
}
