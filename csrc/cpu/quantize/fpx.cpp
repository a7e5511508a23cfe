#include "cpu/quantize/fpx.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace tq {
namespace {

// Rounds FP32 numbers to one FPx format: to nearest, ties to the even code, saturating.
class Rounder {
 public:
  explicit Rounder(const Format& format)
      : sign_shift_(format.exponent_bits + format.mantissa_bits),
        dropped_(23 - format.mantissa_bits),
        rebias_((127 - format.exponent_bias()) << 23) {}

  float max_value() const { return std::bit_cast<float>(max_bits()); }

  // Masks in place of branches, so that a loop over it is vectorized.
  uint32_t code(float value) const {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const int32_t magnitude = std::min<int32_t>(bits & INT32_MAX, max_bits());
    const int32_t min_normal = rebias_ + (1 << 23);

    const int32_t wide = magnitude - rebias_;
    const int32_t normal =
        (wide + (1 << (dropped_ - 1)) - 1 + ((wide >> dropped_) & 1)) >> dropped_;

    // The last bit of `anchor` is worth one subnormal step, so adding to it rounds and counts.
    const int32_t anchor = min_normal + (dropped_ << 23);
    const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(anchor);
    const int32_t subnormal = std::bit_cast<int32_t>(sum) - anchor;

    const int32_t is_subnormal = -(magnitude < min_normal);
    return (bits >> 31 << sign_shift_) | (subnormal & is_subnormal) | (normal & ~is_subnormal);
  }

  // The number that `code(value)` stands for. The anchor is that of the value's own binade.
  float nearest(float value) const {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const int32_t magnitude = std::min<int32_t>(bits & INT32_MAX, max_bits());
    const int32_t binade = std::max(magnitude & 0x7f800000, rebias_ + (1 << 23));
    const float anchor = std::bit_cast<float>(binade + (dropped_ << 23));
    const float rounded = std::bit_cast<float>(magnitude) + anchor - anchor;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(rounded) | (bits & 0x80000000));
  }

 private:
  int32_t max_bits() const { return (((1 << sign_shift_) - 1) << dropped_) + rebias_; }

  int sign_shift_, dropped_;
  int32_t rebias_;  // FP32's exponent bias less the format's, in the exponent field
};

// Eight codes of `bits` bits fill `bits` bytes. Codes past `count` must be zeros.
uint8_t* write_stream(const uint32_t* codes, int count, int bits, uint8_t* out) {
  for (int first = 0; first < count; first += 8) {
    uint64_t word = 0;
    for (int i = 0; i < 8; ++i) word |= uint64_t{codes[first + i]} << (i * bits);
    const int bytes = (std::min(count - first, 8) * bits + 7) / 8;
    for (int i = 0; i < bytes; ++i) *out++ = static_cast<uint8_t>(word >> (8 * i));
  }
  return out;
}

constexpr int kBatch = 256;

float scale_for(const Rounder& rounder, float largest) {
  const float scale = largest / rounder.max_value();
  return std::isinf(scale * rounder.max_value()) ? std::nextafter(scale, 0.0f) : scale;
}

}  // namespace

float encode_fpx_row(const Format& format, const float* weights, int64_t count, float largest,
                     uint8_t* row) {
  const Rounder rounder(format);
  const float scale = scale_for(rounder, largest);
  const float divisor = scale > 0 ? scale : 1;

  uint32_t codes[kBatch];
  for (int64_t first = 0; first < count; first += kBatch) {
    const int size = std::min<int64_t>(kBatch, count - first);
    for (int i = 0; i < size; ++i) codes[i] = rounder.code(weights[first + i] / divisor);
    std::fill(codes + size, codes + kBatch, 0);
    row = write_stream(codes, size, format.block_bits, row);
  }
  return scale;
}

// Tries the plain scale, and then those from an octave above it down, until clipping has doubled
// the error.
float fit_fpx_scale(const Format& format, const float* weights, const Objective& objective) {
  constexpr float kRatio = 0.9170040f;  // eight steps an octave
  constexpr int kSteps = 32, kSums = 8;
  const Rounder rounder(format);
  const int64_t count = objective.columns;
  float largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(weights[i]));
  const float plain = scale_for(rounder, largest);
  if (!std::isnormal(plain * 0x1p-4f)) return plain;

  const auto cost = [&](float scale) {  // in units of the plain scale
    const float inverse = 1 / scale, unit = scale / plain;
    float sums[kSums] = {}, terms[kBatch];
    for (int64_t first = 0; first < count; first += kBatch) {
      const int size = std::min<int64_t>(kBatch, count - first);
      for (int i = 0; i < size; ++i) {
        const float value = weights[first + i] * inverse, miss = value - rounder.nearest(value);
        terms[i] = miss * miss * objective.importance[first + i];
      }
      std::fill(terms + size, terms + kBatch, 0.0f);
      for (int i = 0; i < kBatch; i += kSums) {
        for (int j = 0; j < kSums; ++j) sums[j] += terms[i + j];
      }
    }
    return std::accumulate(sums, sums + kSums, 0.0f) * unit * unit;
  };
  float best = plain, least = cost(plain), scale = 2 * plain;
  for (int step = 0; step < kSteps; ++step) {
    scale *= kRatio;
    if (std::isinf(scale * rounder.max_value())) continue;
    const float error = cost(scale);
    if (error < least) best = scale, least = error;
    if (scale < plain && error > 2 * least) break;
  }
  return best;
}

void encode_fpx_row(const Format& format, float* weights, const Objective& objective, float scale,
                    uint8_t* row) {
  const Rounder rounder(format);
  const float divisor = scale > 0 ? scale : 1;
  const int64_t count = objective.columns;
  uint32_t codes[kBatch];
  for (int64_t first = 0; first < count; first += kBatch) {
    const int size = std::min<int64_t>(kBatch, count - first);
    for (int64_t i = first; i < first + size; ++i) {
      const float level = rounder.nearest(weights[i] / divisor);
      const float error = weights[i] -= scale * level;
      codes[i - first] = rounder.code(level);
      if (!objective.feedback) continue;
      const float* shares = objective.feedback + i * count;
      for (int64_t j = i + 1; j < count; ++j) weights[j] -= error * shares[j];
    }
    std::fill(codes + size, codes + kBatch, 0);
    row = write_stream(codes, size, format.block_bits, row);
  }
}

}  // namespace tq
