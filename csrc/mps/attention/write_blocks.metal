// Quantizes rows to the blocks of TQ_FORMAT. Half a simdgroup takes a block: its lanes search for
// the scale together, and lane i then stores the codes of numbers i and i + 16.
//
// A block with a number that does not fit is stored as zeros, with a NaN for its scale.
#include "attention/fit.h"
#include "attention/write.h"
#include "generated/formats.h"

typedef TQ_FORMAT::Described Format;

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
    fits = fits && abs(x[i]) <= Format::kMaxWeight;
  }
  TQ_UNROLL for (uint i = 0; i < 32; ++i) x[i] = fits ? x[i] : 0.0f;
  const Fit fit = Format::kHasOffset ? fit_affine<Format>(x, lane) : fit_scale<Format>(x, lane);
  const ushort scale = finite_half_bits(fit.scale), offset = finite_half_bits(fit.offset);

  uint codes[2];
  TQ_UNROLL for (uint i = 0; i < 2; ++i) {
    const float number = fits ? load_float(numbers, first + lane + 16 * i, job.source_type) : 0.0f;
    codes[i] = Grid<Format>::code((number - widen_half(offset)) *
                                  Search::inverse_or_zero(widen_half(scale)));
  }
  uint fifth_bits = (codes[0] >> 4 | codes[1] >> 4 << 16) << lane;
  TQ_UNROLL for (uint apart = 1; apart < kSearchLanes; apart *= 2) {
    if (Format::kCodeBits == 5) fifth_bits |= simd_shuffle_xor(fifth_bits, ushort(apart));
  }

  if (index >= blocks) return;
  device uchar* block = target + row_at + index * Format::kBytes;
  store_bytes(block, fits ? uint(scale) : 0x7e00u, 2, lane);
  if (Format::kHasOffset) store_bytes(block + 2, uint(offset), 2, lane);
  if (Format::kCodeBits == 5) store_bytes(block + Format::kFifthBitsAt, fifth_bits, 4, lane);
  if (Format::kCodeBits == 8) {
    block[Format::kCodesAt + lane] = uchar(codes[0] - 127u);
    block[Format::kCodesAt + lane + 16] = uchar(codes[1] - 127u);
  } else {
    block[Format::kCodesAt + lane] = uchar((codes[0] & 15u) | codes[1] << 4);
  }
}
