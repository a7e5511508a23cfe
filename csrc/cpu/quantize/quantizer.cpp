#include "cpu/quantize/quantizer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "cpu/quantize/fpx.h"

namespace tq {
namespace {

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Masks in place of branches, so that a loop over it is vectorized.
float from_f16(uint16_t bits) {
  const int32_t magnitude = bits & 0x7fff;
  const int32_t is_subnormal = -(magnitude < 0x0400), is_special = -(magnitude >= 0x7c00);
  const int32_t normal = ((magnitude << 13) + ((127 - 15) << 23)) | (is_special & 0x7f800000);
  const int32_t subnormal = std::bit_cast<int32_t>(magnitude * 0x1p-24f);
  const uint32_t sign = static_cast<uint32_t>(bits & 0x8000) << 16;
  return std::bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

float from_f32(float value) { return value; }

template <class T, float (*Convert)(T)>
void widen(const void* data, int64_t offset, int64_t stride, int64_t count, float* out) {
  const T* values = static_cast<const T*>(data) + offset;
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = Convert(values[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = Convert(values[i * stride]);
  }
}

// NaN if any value is. As integers, magnitudes keep their order, with NaN above infinity.
float max_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  }
  return std::bit_cast<float>(largest);
}

}  // namespace

Quantizer::Quantizer(const Format& format, BlockEncoder encoder, WeightView weight, uint8_t* data,
                     float* scales)
    : format_(format),
      encoder_(encoder),
      weight_(weight),
      data_(data),
      scales_(scales),
      columns_(weight.sizes[weight.dims - 1]) {
  for (int d = 0; d + 1 < weight.dims; ++d) rows_ *= weight.sizes[d];
}

int64_t Quantizer::tasks() const {
  if (format_.is_fpx()) return (rows_ + task_rows() - 1) / task_rows();
  return (rows_ * columns_ + kTaskWeights - 1) / kTaskWeights;
}

// Copies weights [first, first + count), numbered in row-major order, as FP32.
void Quantizer::load(int64_t first, int64_t count, float* out) const {
  const auto convert = weight_.dtype == DType::f32    ? widen<float, from_f32>
                       : weight_.dtype == DType::bf16 ? widen<uint16_t, from_bf16>
                                                      : widen<uint16_t, from_f16>;
  for (int64_t done = 0; done < count;) {
    int64_t offset = 0, rest = first + done;
    for (int d = weight_.dims - 1; d >= 0; --d) {
      offset += rest % weight_.sizes[d] * weight_.strides[d];
      rest /= weight_.sizes[d];
    }
    const int64_t length = std::min(count - done, columns_ - (first + done) % columns_);
    convert(weight_.data, offset, weight_.strides[weight_.dims - 1], length, out + done);
    done += length;
  }
}

std::optional<BadWeight> Quantizer::run(int64_t begin, int64_t end) const {
  const bool by_row = format_.is_fpx();
  const int64_t piece = by_row ? columns_ : kTaskWeights;
  if (by_row) {
    begin *= task_rows();
    end = std::min(end * task_rows(), rows_);
  }
  const float limit = format_.max_weight;
  std::vector<float> buffer(piece);
  float* const weights = buffer.data();
  for (int64_t i = begin; i < end; ++i) {
    const int64_t first = i * piece, count = std::min(piece, rows_ * columns_ - first);
    load(first, count, weights);
    const float largest = max_magnitude(weights, count);
    if (!(largest <= limit)) {
      const auto fits = [&](float w) { return std::abs(w) <= limit; };
      const float* bad = std::find_if_not(weights, weights + count, fits);
      return BadWeight{first + (bad - weights), *bad};
    }
    if (by_row) {
      uint8_t* row = data_ + i * format_.row_bytes(columns_);
      scales_[i] = encode_fpx_row(format_, weights, count, largest, row);
    } else {
      encoder_(format_.id, weights, count / format_.block, data_ + format_.row_bytes(first));
    }
  }
  return std::nullopt;
}

}  // namespace tq
