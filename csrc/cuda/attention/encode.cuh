// Quantizes one block of a KV row in eight lanes, by the search of csrc/cpu/quantize/kernels/fit.h.
//
// The search rounds the block at several starting scales, and solves each for its best scale by
// least squares. The lanes each try their share of the starts, so a token waits for one or two.
#pragma once

#include "cuda/attention/formats.h"
#include "cuda/elements.cuh"

namespace tq::cuda::attention {

inline constexpr int kBlockLanes = 8;

struct Sweep {
  float first = 0, step = 0;
  int count = 0;

  constexpr float operator[](int i) const { return first + step * i; }
};

struct Search {
  float low, high;  // the ends of the grid of levels
  float limit;      // the largest magnitude that an FP16 scale can reach
  // The levels to put the largest number at. With an offset, `below` says how far inside the
  // smallest and the largest number the grid's ends lie.
  Sweep below, above;

  static constexpr Search of(KvFormatId id) {
    constexpr float kHalfMax = 65504;
    switch (id) {
      case KvFormatId::q4_0:
        return {-8, 7, 8 * kHalfMax, {-7, -0.25f, 8}, {7, 0.4f, 2}};
      case KvFormatId::q5_0:
        return {-16, 15, 16 * kHalfMax, {-14.5f, -0.25f, 10}};
      case KvFormatId::q8_0:
        return {-127, 127, 127 * kHalfMax, {}, {127, -0.7f, 6}};
      case KvFormatId::iq4_nl:
        return {-127, 113, 127 * kHalfMax, {-103, -6, 8}, {95, 6, 7}};
      case KvFormatId::q4_1:
      case KvFormatId::q5_1:
        return {0, id == KvFormatId::q4_1 ? 15.0f : 31.0f, kHalfMax, {-0.35f, 0.35f, 3}};
      default:
        return {};
    }
  }
};

template <bool HasTable>
class BlockEncoder {
 public:
  __device__ BlockEncoder(const RowFormat& format, const Search& search, const float (&x)[kKvBlock])
      : format_(format), search_(search), x_(x) {}

  // All lanes of the warp must call it. `own` are the numbers 2j, 2j + 1, 2j + 16 and 2j + 17 of
  // lane j. A block that does not fit gets a NaN for its scale. A null `block` is not written.
  __device__ void write(const float (&own)[4], uint8_t* block) const {
    bool fits = true;
#pragma unroll
    for (int i = 0; i < kKvBlock; ++i) fits &= fabsf(x_[i]) <= search_.limit;
    const Fit fit = !HasTable && format_.has_offset ? fit_affine() : fit_scale();
    const uint16_t scale = fits ? to_half(fit.scale) : 0x7e00,
                   offset = fits ? to_half(fit.offset) : 0;
    const float inverse = inverse_or_zero(ptx::f16_to_float(scale));

    const int j = threadIdx.x % kBlockLanes;
    int codes[4];
    uint32_t high_bits = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes[i] = code(fits ? (own[i] - ptx::f16_to_float(offset)) * inverse : 0);
      high_bits |= uint32_t(codes[i] >> 4 & 1) << (2 * j + i % 2 + i / 2 * 16);
    }
    for (int bit = 1; bit < kBlockLanes; bit *= 2) high_bits |= ptx::shuffle_xor(high_bits, bit);
    if (!block) return;
    if (j < (format_.has_offset ? 4 : 2)) block[j] = (j < 2 ? scale : offset) >> j % 2 * 8;
    if (format_.code_bits == 5 && j < 4) block[format_.high_bits_at + j] = high_bits >> 8 * j;
    uint8_t* mine = block + format_.codes_at + 2 * j;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (format_.code_bits == 8) {
        mine[i] = codes[i] - 127, mine[16 + i] = codes[2 + i] - 127;
      } else {
        mine[i] = (codes[i] & 15) | codes[2 + i] << 4;
      }
    }
  }

 private:
  struct Fit {
    float scale = 0, offset = 0, error = __builtin_inff();

    __device__ void keep_better(const Fit& other) {
      if (other.error < error) *this = other;
    }
  };

  __device__ static float inverse_or_zero(float v) { return fabsf(v) > 0x1p-40f ? 1 / v : 0; }
  __device__ static uint16_t to_half(float v) {
    return from_float<DType::f16>(fminf(fmaxf(v, -65504.0f), 65504.0f));
  }

  __device__ static float level(int index) {
    constexpr ggml::Table table = ggml::kIq4;
    return int8_t(table.words[index / 4] >> index % 4 * 8);
  }

  __device__ float nearest(float v) const {
    if (!HasTable) return fminf(fmaxf(v, search_.low), search_.high) + 0x1.8p23f - 0x1.8p23f;
    float found = level(0);
#pragma unroll
    for (int i = 1; i < 16; ++i) found = v > (level(i - 1) + level(i)) / 2 ? level(i) : found;
    return found;
  }

  __device__ int code(float v) const {
    if (!HasTable) return nearest(v) - search_.low;
    int index = 0;
#pragma unroll
    for (int i = 1; i < 16; ++i) index += v > (level(i - 1) + level(i)) / 2;
    return index;
  }

  // Rounds at a scale and offset, and regresses the residuals r on the levels q.
  template <bool HasOffset>
  __device__ Fit refit(float scale, float offset) const {
    const float inverse = inverse_or_zero(scale);
    float q1 = 0, r1 = 0, qq = 0, rq = 0, rr = 0;
#pragma unroll
    for (int i = 0; i < kKvBlock; ++i) {
      const float v = (HasOffset ? x_[i] - offset : x_[i]) * inverse, q = nearest(v), r = v - q;
      q1 += q, r1 += r, qq += q * q, rq += r * q, rr += r * r;
    }
    if (!HasOffset) {
      const float slope = rq * inverse_or_zero(qq);
      return {scale + scale * slope, 0, (rr - slope * rq) * scale * scale};
    }
    const float shift = fminf((qq * r1 - q1 * rq) * inverse_or_zero(kKvBlock * qq - q1 * q1),
                              (search_.limit - offset) * inverse);
    const float slope = (rq - shift * q1) * inverse_or_zero(qq);
    const float left = rr - slope * (rq - shift * q1) - shift * (2 * r1 - kKvBlock * shift);
    return {scale + scale * slope, offset + scale * shift, left * scale * scale};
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
    float peak = 0;
#pragma unroll
    for (int i = 0; i < kKvBlock; ++i) peak = fabsf(x_[i]) > fabsf(peak) ? x_[i] : peak;
    const int below = search_.below.count;
    Fit best;
#pragma unroll 1
    for (int i = threadIdx.x % kBlockLanes; i < below + search_.above.count; i += kBlockLanes) {
      best.keep_better(
          refit<false>(peak / (i < below ? search_.below[i] : search_.above[i - below]), 0));
    }
    return best_of_lanes(best);
  }

  __device__ Fit fit_affine() const {
    float low = x_[0], high = x_[0];
#pragma unroll
    for (int i = 1; i < kKvBlock; ++i) low = fminf(low, x_[i]), high = fmaxf(high, x_[i]);
    const Sweep& insets = search_.below;
    Fit best;
#pragma unroll 1
    for (int i = threadIdx.x % kBlockLanes; i < insets.count * insets.count; i += kBlockLanes) {
      const float scale =
          (high - low) / (search_.high + insets[i / insets.count] + insets[i % insets.count]);
      best.keep_better(refit<true>(scale, low + scale * insets[i / insets.count]));
    }
    best = best_of_lanes(best);
    best.keep_better(refit<true>(best.scale, best.offset));
    return best;
  }

  const RowFormat& format_;
  const Search& search_;
  const float (&x_)[kKvBlock];
};

}  // namespace tq::cuda::attention
