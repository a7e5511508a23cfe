// Quantizes one block of a KV row in eight lanes, by the search of formats/search.h. The lanes each
// try their share of its starts, so a token waits for one or two.
#pragma once

#include <cfloat>

#include "cuda/attention/formats.h"
#include "cuda/elements.cuh"
#include "formats/search.h"

namespace tq::cuda::attention {

inline constexpr int kBlockLanes = 8;

// Whether a token with this slot is written to a pool of so many positions.
__device__ inline bool is_stored(int64_t slot, int64_t positions) {
  TQ_DEVICE_ASSERT(slot >= -1 && slot < positions, "slots must be positions of the pool, or -1");
  return slot >= 0;
}

// An infinity stays one. A number that rounding would make one becomes NaN, which no cap hides.
__device__ inline float storable(float number, DType dtype) {
  const float limit = dtype == DType::f32   ? FLT_MAX
                      : dtype == DType::f16 ? 0x1.ffdffep15f
                                            : 0x1.fefffep127f;
  return fabsf(number) > limit && fabsf(number) <= FLT_MAX ? __builtin_nanf("") : number;
}

// What a format's description says of its encoder, for a kernel to read when it runs.
struct Encoding {
  float low, high;  // the ends of the levels
  float limit;      // the largest magnitude that an FP16 scale can reach
  Starts starts;

  template <class F>
  static constexpr Encoding of() {
    return {F::kLow, F::kHigh, F::kMaxWeight, F::starts()};
  }

  static constexpr Encoding of(KvFormatId id) {
#define TQ_MATCH(name) \
  if (id == KvFormatId::name) return of<Described<FormatId::name>>();
    TQ_KV_BLOCK_FORMATS(TQ_MATCH)
#undef TQ_MATCH
    return {};
  }
};

struct Numbers {
  using Float = float;
  using Int = int;

  __device__ static float splat(float value) { return value; }
  __device__ static float abs(float v) { return fabsf(v); }
  __device__ static float min(float a, float b) { return fminf(a, b); }
  __device__ static float max(float a, float b) { return fmaxf(a, b); }
  __device__ static int one_if(bool condition) { return condition; }
};

// The integers from `low` to `high`; the code of `low` is 0.
struct IntegerGrid {
  float low, high;

  __device__ float nearest(float v) const {
    return fminf(fmaxf(v, low), high) + 0x1.8p23f - 0x1.8p23f;
  }
  __device__ int code(float v) const { return nearest(v) - low; }
};

template <bool HasTable>
class BlockEncoder {
 public:
  // All lanes of the warp must do this and write. `own` are the numbers 4j to 4j + 3 of lane j.
  __device__ BlockEncoder(const RowFormat& format, const Encoding& encoding, float4 own)
      : format_(format), encoding_(encoding), own_{own.x, own.y, own.z, own.w} {
    const int first_lane = threadIdx.x % kWarpSize / kBlockLanes * kBlockLanes;
#pragma unroll
    for (int i = 0; i < kKvBlock; ++i) x_[i] = ptx::shuffle(own_[i % 4], first_lane + i / 4);
  }

  // A block that does not fit gets a NaN for its scale. A null `block` is not written.
  __device__ void write(uint8_t* block) const {
    bool fits = true;
#pragma unroll
    for (int i = 0; i < kKvBlock; ++i) fits &= fabsf(x_[i]) <= encoding_.limit;
    const Fit fit = !HasTable && format_.has_offset ? fit_affine() : fit_scale();
    const uint16_t scale = fits ? to_half(fit.scale) : 0x7e00,
                   offset = fits ? to_half(fit.offset) : 0;
    const float inverse = Search::inverse_or_zero(ptx::f16_to_float(scale));

    const int j = threadIdx.x % kBlockLanes;
    const bool has_bytes = format_.code_bits == 8;
    uint32_t bytes = 0, high_bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int code = grid().code(fits ? (own_[i] - ptx::f16_to_float(offset)) * inverse : 0);
      bytes |= uint32_t(has_bytes ? (code - 127) & 255 : code & 15) << 8 * i;
      high_bits |= uint32_t(code >> 4 & 1) << (4 * j + i);
    }
    for (int bit = 1; bit < kBlockLanes; bit *= 2) high_bits |= ptx::shuffle_xor(high_bits, bit);
    // The numbers i and i + 16 share a byte of nibbles, so the lanes j and j + 4 share four.
    const uint32_t others = ptx::shuffle_xor(bytes, kBlockLanes / 2);
    if (!block) return;
    if (j < (format_.has_offset ? 4 : 2)) block[j] = (j < 2 ? scale : offset) >> j % 2 * 8;
    if (format_.code_bits == 5 && j < 4) block[format_.high_bits_at + j] = high_bits >> 8 * j;
    if (!has_bytes && j >= kBlockLanes / 2) return;
    if (!has_bytes) bytes |= others << 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) block[format_.codes_at + 4 * j + i] = bytes >> 8 * i;
  }

 private:
  using Search = tq::Search<Numbers>;
  using Fit = Search::Fit;

  __device__ static uint16_t to_half(float v) {
    return from_float<DType::f16>(fminf(fmaxf(v, -65504.0f), 65504.0f));
  }

  __device__ auto grid() const {
    if constexpr (HasTable) {
      return TableGrid<Numbers, Described<kTableFormat>>{};
    } else {
      return IntegerGrid{encoding_.low, encoding_.high};
    }
  }

  // Of equally good fits, that of the first lane, so that all agree.
  __device__ static Fit best_of_lanes(Fit fit) {
    for (int bit = 1; bit < kBlockLanes; bit *= 2) {
      const Fit other{ptx::shuffle_xor(fit.scale, bit), ptx::shuffle_xor(fit.offset, bit),
                      ptx::shuffle_xor(fit.error, bit)};
      if (other.error < fit.error || (other.error == fit.error && threadIdx.x & bit)) fit = other;
    }
    return fit;
  }

  __device__ Fit fit_scale() const {
    const Starts& starts = encoding_.starts;
    const float peak = Search::peak_of<kKvBlock>(x_);
    Fit best = Search::no_fit();
#pragma unroll 1
    for (int i = threadIdx.x % kBlockLanes; i < Search::scale_starts(starts); i += kBlockLanes) {
      best = Search::better(best, Search::try_scale<kKvBlock>(grid(), x_, peak, starts, i));
    }
    return best_of_lanes(best);
  }

  __device__ Fit fit_affine() const {
    const Starts& starts = encoding_.starts;
    const auto refit = [&](Fit from) {
      return Search::refit_affine<kKvBlock>(grid(), x_, from, encoding_.limit);
    };
    const Search::Extremes extremes = Search::extremes_of<kKvBlock>(x_, encoding_.limit);
    Fit best = Search::no_fit();
#pragma unroll 1
    for (int i = threadIdx.x % kBlockLanes; i < Search::affine_starts(starts); i += kBlockLanes) {
      best = Search::better(best, refit(Search::affine_start(extremes, encoding_.high, starts, i)));
    }
    best = best_of_lanes(best);
    return Search::better(best, refit(best));
  }

  const RowFormat& format_;
  const Encoding& encoding_;
  float own_[4], x_[kKvBlock];
};

}  // namespace tq::cuda::attention
