#include "cpu/quantize/fpx.h"

#include <algorithm>
#include <bit>
#include <cmath>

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

}  // namespace

float encode_fpx_row(const Format& format, const float* weights, int64_t count, float largest,
                     uint8_t* row) {
  const Rounder rounder(format);
  float scale = largest / rounder.max_value();
  if (std::isinf(scale * rounder.max_value())) scale = std::nextafter(scale, 0.0f);
  const float divisor = scale > 0 ? scale : 1;

  constexpr int kBatch = 256;
  uint32_t codes[kBatch];
  for (int64_t first = 0; first < count; first += kBatch) {
    const int size = std::min<int64_t>(kBatch, count - first);
    for (int i = 0; i < size; ++i) codes[i] = rounder.code(weights[first + i] / divisor);
    std::fill(codes + size, codes + kBatch, 0);
    row = write_stream(codes, size, format.block_bits, row);
  }
  return scale;
}

}  // namespace tq
