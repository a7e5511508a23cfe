// Vector types of the instruction set's width, and what can be said of them in plain C++.
//
// Everything in cpu/formats/ and in a folder named kernels is compiled once per instruction set,
// into the namespace tq::TQ_ISA. It must not call inline functions from outside that namespace, the
// standard library's included: the linker would keep one copy for all, perhaps the one with the
// widest instructions.
#pragma once

#include <cstdint>

#define TQ_INLINE __attribute__((always_inline)) inline
#define TQ_INLINE_LAMBDA __attribute__((always_inline))
#define TQ_UNROLL _Pragma("GCC unroll 64")
#define TQ_UNROLL_TWICE _Pragma("GCC unroll 2")
#define TQ_NO_UNROLL _Pragma("GCC unroll 1")

namespace tq::TQ_ISA {

inline constexpr int kVectorBytes = TQ_VECTOR_BYTES;
inline constexpr int kLanes = kVectorBytes / 4;

template <class T, int kCount>
using Vector [[gnu::vector_size(sizeof(T) * kCount)]] = T;

using F32 = Vector<float, kLanes>;
using I32 = Vector<int32_t, kLanes>;
using U32 = Vector<uint32_t, kLanes>;
using I16 = Vector<int16_t, 2 * kLanes>;
using U16 = Vector<uint16_t, 2 * kLanes>;
using I8 = Vector<int8_t, 4 * kLanes>;
using U8 = Vector<uint8_t, 4 * kLanes>;
using Shorts = Vector<uint16_t, kLanes>;  // one for each lane
using Bytes = Vector<uint8_t, kLanes>;

template <class T>
TQ_INLINE T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
TQ_INLINE void store(void* destination, T value) {
  __builtin_memcpy(destination, &value, sizeof value);
}

template <class To, class From>
TQ_INLINE To convert(From v) {
  return __builtin_convertvector(v, To);
}

TQ_INLINE F32 splat(float value) { return value - F32{}; }
TQ_INLINE U32 splat_word(const void* source) { return load<uint32_t>(source) + U32{}; }

template <class V>
TQ_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
TQ_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101u; }

TQ_INLINE U32 subtract_bytes(U32 v, uint8_t amount) { return U32(U8(v) - amount); }

// Byte `index` of each lane, sign-extended.
TQ_INLINE I32 signed_byte(U32 v, int index) { return I32(v << (24 - 8 * index)) >> 24; }

// Combines a vector's lanes down to four: lane j of the result covers lanes j, j + 4, and so on.
template <class Combine>
TQ_INLINE Vector<int32_t, 4> fold_to_four(I32 v, Combine combine) {
  union {
    I32 whole;
    Vector<int32_t, 4> parts[kLanes / 4];
  } split{v};
  TQ_UNROLL for (int n = kLanes / 8; n > 0; n /= 2) {
    TQ_UNROLL for (int i = 0; i < n; ++i) {
      split.parts[i] = combine(split.parts[i], split.parts[i + n]);
    }
  }
  return split.parts[0];
}

// Calls visit(token, vector) over a tile, unrolled so that the tile can live in registers.
template <class V, int kTokens, int kVectors, class Visit>
TQ_INLINE void for_each_sum(const V (&)[kTokens][kVectors], Visit visit) {
  TQ_UNROLL for (int t = 0; t < kTokens; ++t) {
    TQ_UNROLL for (int v = 0; v < kVectors; ++v) visit(t, v);
  }
}

// Makes the compiler load again what it needs after this point. Left alone, it keeps earlier loads
// in registers that it does not have, and spills them.
TQ_INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// Starts to bring a cache line in. The address need not be valid. The empty asm keeps the compiler
// from hoisting a block's prefetches into one burst, which would stall on the miss queue.
TQ_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  asm volatile("");
}

}  // namespace tq::TQ_ISA
