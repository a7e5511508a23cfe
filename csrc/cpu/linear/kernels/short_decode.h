// One token of floats times FPx weights, where integers multiply sooner than codes become floats.
//
// A weight is a whole number of its format's units, which fits an int16. An activation is cut into
// two int16, which keep it to within 2^-30 of the largest in its chunk. A chunk in which that is
// coarse for more than a few is multiplied as floats. The streams take turns, as in int8_decode.h.
#pragma once

#include "cpu/linear/kernels/float_product.h"
#include "cpu/linear/kernels/int8_decode.h"

namespace tq::TQ_ISA {

inline constexpr float kLowSteps = 1 << 15;

// The biased exponent of the largest of x, or 0 if int16 cannot stand in for them: that is not
// finite, or is near the subnormals, or dwarfs an eighth of those that are not zero.
inline int splitting_exponent(const float* x, int count) {
  constexpr int kLeast = 32, kInfinite = 255, kMostRange = 14;  // which leaves a value 16 bits
  I32 largest{}, votes{};
  for (int i = 0; i < count; i += kLanes) largest = max(largest, load<I32>(x + i) & INT32_MAX);
  const auto four = fold_to_four(largest, [](auto a, auto b) { return max(a, b); });
  const int exponent = max(max(four[0], four[1]), max(four[2], four[3])) >> 23;
  if (exponent < kLeast || exponent == kInfinite) return 0;
  for (int i = 0; i < count; i += kLanes) {
    const I32 size = load<I32>(x + i) & INT32_MAX;
    votes += 7 * (size != 0) - 8 * (size >= (exponent - kMostRange) << 23);  // true is -1
  }
  const auto sums = fold_to_four(votes, [](auto a, auto b) { return a + b; });
  return sums[0] + sums[1] + sums[2] + sums[3] > 0 ? exponent : 0;
}

// x = unit * (high + low / kLowSteps). A step's four are in the order 0, 2, 1, 3.
template <class D>
struct SplitChunk {
  int16_t terms[2 * kChunkWords];  // all the high ones, then the low
  float unit;

  TQ_INLINE SplitChunk(const float* x, int count, int exponent) {
    const float factor = __builtin_bit_cast(float, (127 + 14 + 127 - exponent) << 23);
    unit = 1 / factor;
    for (int i = 0; i < count; i += kLanes) {
      const F32 scaled = load<F32>(x + i) * factor;
      const I32 whole = min(round_to_int(scaled), I32{} + INT16_MAX);
      store(terms + i, D::paired(whole));
      store(terms + kChunkWords + i,
            D::paired(round_to_int((scaled - convert<F32>(whole)) * kLowSteps)));
    }
  }
};

// Adds one block of a panel to `totals`.
template <class F>
TQ_INLINE void add_short_block(const uint8_t* block, const int16_t* x, float unit, F32* totals) {
  static_assert(int64_t{cpu::kFpxBlock} * F::kMaxUnits * -INT16_MIN <= INT32_MAX);
  asm("" : "+r"(x));  // or GCC keeps the address of each pair, and spills them
  const int16_t *high = x, *low = x + kChunkWords;
  I32 highs[kPanelVectors] = {}, lows[kPanelVectors] = {};
  TQ_UNROLL for (int step = 0; step < cpu::kFpxBlock / 4; ++step) {
    forget_loads();
    TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      U32 pairs[2];
      Decoder<typename F::Element>::as_units(F::elements({block, v * kLanes}, step), pairs);
      TQ_UNROLL for (int i = 0; i < 2; ++i) {
        highs[v] = add_pair_products(highs[v], pairs[i], high, 2 * step + i);
        lows[v] = add_pair_products(lows[v], pairs[i], low, 2 * step + i);
      }
    }
  }
  TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const F32 sum = fma(convert<F32>(lows[v]), splat(1 / kLowSteps), convert<F32>(highs[v]));
    totals[v] = fma(sum, splat(unit), totals[v]);
  }
}

template <class F>
void decode_shorts(const cpu::Streams& chunk, int blocks, const uint8_t* prepared, float* sums) {
  const auto* floats = reinterpret_cast<const float*>(prepared);
  const int count = blocks * cpu::kFpxBlock, exponent = splitting_exponent(floats, count);
  if (!exponent) return decode_floats<FloatWords, F, 1>(chunk, blocks, prepared, sums);
  const SplitChunk<Decoder<typename F::Element>> x(floats, count, exponent);
  const float unit = x.unit * F::Element::kUnit;
  cpu::Streams streams = chunk;
  F32 totals[cpu::kStreams][kPanelVectors] = {};
  for (int b = 0; b < blocks; ++b, streams.position += kPackedBytes<F>) {
    const uint8_t* block = streams.first + streams.position;
    uintptr_t ahead = stream_address(streams, streams.position + kPrefetchBytes<F>);
    TQ_NO_UNROLL for (int s = 0; s < streams.count; ++s) {
      prefetch_bytes<kPackedBytes<F>>(ahead);
      add_short_block<F>(block, x.terms + b * cpu::kFpxBlock, unit, totals[s]);
      block += streams.stride, ahead += streams.stride;
    }
  }
  for (int s = 0; s < streams.count; ++s) {
    TQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      float* out = sums + s * streams.rows + v * kLanes;
      store(out, load<F32>(out) + totals[s][v]);
    }
  }
}

}  // namespace tq::TQ_ISA
