// Numbers in memory. Tensors are bound as bytes, and strides are in bytes unless they say
// otherwise.
//
// A type that a hot loop reads is a template argument. Any other is a code that the launch passes,
// so that outputs, biases and masks do not multiply the number of shaders to compile.
// BF16 is handled as bits, since the first Apple GPUs have no such type.
#pragma once

#include <metal_stdlib>

using namespace metal;

#define TQ_INLINE inline __attribute__((always_inline))
#define TQ_UNROLL _Pragma("clang loop unroll(full)")

constant constexpr uint kLanes = 32;  // of a simdgroup

// The codes of torchqkern/_backends/mps/shader.py.
enum TypeCode { kAbsent, kFloat32, kBfloat16, kFloat16, kBool, kInt32, kInt64 };

template <typename T>
TQ_INLINE T read_at(const device uchar* address) {
  return *reinterpret_cast<const device T*>(address);
}

template <typename T>
TQ_INLINE void write_at(device uchar* address, T value) {
  *reinterpret_cast<device T*>(address) = value;
}

// `load` takes four numbers, which need only the alignment of one.
struct F32 {
  typedef float Single;
  typedef float4 Four;
  static TQ_INLINE Four load(const device uchar* address) {
    return float4(*reinterpret_cast<const device packed_float4*>(address));
  }
  static TQ_INLINE float4 widen(Four stored) { return stored; }
};

struct F16 {
  typedef ushort Single;
  typedef ushort4 Four;
  static TQ_INLINE Four load(const device uchar* address) {
    return ushort4(*reinterpret_cast<const device packed_ushort4*>(address));
  }
  static TQ_INLINE float4 widen(Four stored) { return float4(as_type<half4>(stored)); }
};

struct BF16 {
  typedef ushort Single;
  typedef ushort4 Four;
  static TQ_INLINE Four load(const device uchar* address) { return F16::load(address); }
  static TQ_INLINE float4 widen(Four stored) { return as_type<float4>(uint4(stored) << 16u); }
};

// Columns [column, column + 4) of a row.
template <typename Element>
TQ_INLINE float4 load_four(const device uchar* row, uint column) {
  return Element::widen(Element::load(row + column * sizeof(typename Element::Single)));
}

// The same, as they are stored, and with zeros from column kWidth on.
template <typename Element, uint kWidth>
TQ_INLINE typename Element::Four load_within(const device uchar* row, uint column) {
  typedef typename Element::Single Single;
  if (kWidth % 32 == 0 || column + 4 <= kWidth) return Element::load(row + column * sizeof(Single));
  typename Element::Four stored = {0, 0, 0, 0};
  TQ_UNROLL for (uint i = 0; i < kWidth % 4; ++i) {
    if (column < kWidth) stored[i] = read_at<Single>(row + (column + i) * sizeof(Single));
  }
  return stored;
}

TQ_INLINE float widen_half(ushort bits) { return float(as_type<half>(bits)); }
TQ_INLINE ushort half_bits(float value) { return as_type<ushort>(half(value)); }

// To nearest, and ties to even.
TQ_INLINE ushort bfloat_bits(float value) {
  const uint bits = as_type<uint>(value);
  if ((bits & 0x7fffffffu) > 0x7f800000u) return ushort(0x7fc0);
  return ushort((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

// Element `index` of an array of floats.
TQ_INLINE float load_float(const device uchar* data, long index, long type) {
  if (type == kFloat32) return read_at<float>(data + 4 * index);
  const ushort bits = read_at<ushort>(data + 2 * index);
  return type == kFloat16 ? widen_half(bits) : as_type<float>(uint(bits) << 16);
}

TQ_INLINE void store_float(device uchar* data, long index, long type, float value) {
  if (type == kFloat32) {
    write_at<float>(data + 4 * index, value);
  } else {
    write_at<ushort>(data + 2 * index, type == kFloat16 ? half_bits(value) : bfloat_bits(value));
  }
}

TQ_INLINE long load_index(const device uchar* data, long index, long type) {
  return type == kInt64 ? read_at<long>(data + 8 * index) : long(read_at<int>(data + 4 * index));
}

// Where the rows of a tensor (*, middle, inner, row) lie.
struct RowLayout {
  long middle, inner;
  long strides[3];
};

TQ_INLINE long row_offset(constant RowLayout& layout, uint row) {
  const uint inner = uint(layout.inner), middle = uint(layout.middle), above = row / inner;
  return above / middle * layout.strides[0] + above % middle * layout.strides[1] +
         row % inner * layout.strides[2];
}
