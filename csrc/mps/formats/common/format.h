// What a format tells the kernels, and the bit tricks that formats share.
//
// A row is cut into units of 32 weights, a unit into two runs of 16 adjacent weights, and a run
// into two pieces of 8. In a run, weight = scale * code + offset. The runs of a unit are those
// that share bytes, so that a thread uses all that it loads; they lie kRunDistance apart.
//
//   static float2 scaling(block, unit, run)     (scale, offset)
//   static Piece codes(block, unit, run, part)  `unit` counts within the block
//
// A GGML format is its name in capitals, and FPx is Fpx<exponent bits, mantissa bits>. For each
// shader, generated/formats.h holds the descriptions and the files of those that its macros name.
#pragma once

#include "elements.h"

#define TQ_BLOCK_LAYOUT(weights, bytes, run_distance, has_offset) \
  static constant constexpr uint kUnits = (weights) / 32;         \
  static constant constexpr uint kBytes = (bytes);                \
  static constant constexpr uint kRunDistance = (run_distance);   \
  static constant constexpr bool kHasOffset = (has_offset)

#define TQ_GGML_LAYOUT(name, run_distance, has_offset) \
  typedef tq::Described<tq::FormatId::name> Described; \
  TQ_BLOCK_LAYOUT(Described::kBlock, Described::kBytes, run_distance, has_offset)

struct Piece {
  float4 low, high;
};

template <typename Format>
TQ_INLINE uint first_column(uint unit, uint run) {
  constexpr uint kInterleaved = Format::kRunDistance / 16;
  return (unit / kInterleaved * 2 + run) * Format::kRunDistance + unit % kInterleaved * 16;
}

template <typename Format>
TQ_INLINE float2 scaling_of(const device uchar* row, uint unit, uint run) {
  return Format::scaling(row + unit / Format::kUnits * Format::kBytes, unit % Format::kUnits, run);
}

template <typename Format>
TQ_INLINE Piece codes_of(const device uchar* row, uint unit, uint run, uint part) {
  const device uchar* block = row + unit / Format::kUnits * Format::kBytes;
  return Format::codes(block, unit % Format::kUnits, run, part);
}

// With an offset, every product of a scale and a code is exact, so fusing changes nothing.
template <typename Format>
TQ_INLINE Piece scaled(Piece codes, float2 scaling) {
  if (!Format::kHasOffset) return {codes.low * scaling.x, codes.high * scaling.x};
  const float4 scale = float4(scaling.x), offset = float4(scaling.y);
  return {fma(codes.low, scale, offset), fma(codes.high, scale, offset)};
}

template <typename Format>
TQ_INLINE Piece weights_of(const device uchar* row, uint unit, uint run, uint part) {
  return scaled<Format>(codes_of<Format>(row, unit, run, part), scaling_of<Format>(row, unit, run));
}

TQ_INLINE float half_at(const device uchar* address) {
  return widen_half(read_at<ushort>(address));
}

// Eight bytes at an address that is a multiple of kAlignment.
template <uint kAlignment>
TQ_INLINE uint2 eight_bytes(const device uchar* address) {
  if (kAlignment >= 4) return uint2(*reinterpret_cast<const device packed_uint2*>(address));
  if (kAlignment == 2) return as_type<uint2>(F16::load(address));
  const device packed_uchar4* fours = reinterpret_cast<const device packed_uchar4*>(address);
  return uint2(as_type<uint>(uchar4(fours[0])), as_type<uint>(uchar4(fours[1])));
}

// Field `index` of each byte, where a byte is cut into fields of kWidth bits.
template <uint kWidth>
TQ_INLINE uint2 byte_fields(uint2 bytes, uint index) {
  return (bytes >> (kWidth * index)) & (((1u << kWidth) - 1u) * 0x01010101u);
}

// Four numbers from two pairs of FP16: bytes 0 and 2 of a word gave `even`, 1 and 3 gave `odd`.
TQ_INLINE float4 interleaved_halves(uint even, uint odd) {
  const float2 a = float2(as_type<half2>(even)), b = float2(as_type<half2>(odd));
  return float4(a.x, b.x, a.y, b.y);
}

// Each byte minus `zero`. The FP16 number 0x64nn is 1024 + nn, so no integer is converted.
TQ_INLINE Piece centred(uint2 bytes, float zero) {
  const uint2 even = (bytes & 0x00ff00ffu) | 0x64006400u;
  const uint2 odd = ((bytes >> 8u) & 0x00ff00ffu) | 0x64006400u;
  return {interleaved_halves(even.x, odd.x) - (1024.0f + zero),
          interleaved_halves(even.y, odd.y) - (1024.0f + zero)};
}

// Two sign-magnitude codes, each with its mantissa at the top of FP16's and its sign just above
// its exponent, to two FP16 numbers that are 2^(bias - 15) times their values. The addition carries
// the sign up to bit 15. Widening to FP32 is lossless, subnormals included.
template <uint kExponentBits>
TQ_INLINE uint minifloat_pair(uint placed) {
  constexpr uint kSign = 0x400u << kExponentBits;
  return (placed + (0x8000u - kSign) * 0x10001u) & ((0x8000u | (kSign - 1u)) * 0x10001u);
}
