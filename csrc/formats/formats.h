// The table of weight formats: what every back end needs to know of each one's canonical layout.
//
// torchqkern/_formats/ describes them, and the build writes that as generated/formats.h: FormatId,
// a struct Described<Id> for each GGML format, their tables, and these lists of X(name):
//
//   TQ_GGML_FORMATS                    all of GGML's
//   TQ_ENCODED_FORMATS                 those with an encoder
//   TQ_CPU_FORMATS, TQ_CUDA_FORMATS    those with a file in that back end's formats/
//   TQ_CPU_READ_ONLY_FORMATS           the CPU's that have no encoder
//   TQ_KV_BLOCK_FORMATS                those that a KV cache can hold
//   TQ_FPX_FORMATS                     X(name, exponent bits, mantissa bits)
#pragma once

#include <cfloat>
#include <cstdint>
#include <string_view>

#include "generated/formats.h"

namespace tq {

// A canonical GGML row is its blocks, as in a GGUF file. A canonical FPx row is a little-endian
// bit stream, padded with zeros to whole bytes: code k is bits [k * b, (k + 1) * b), and reads
// sign, exponent, mantissa from the top. Row scales are FP32, and kept in a second tensor.
struct Format {
  FormatId id;
  float max_weight;  // the largest magnitude that its encoder takes, or 0 if it has none
  std::string_view name;
  int block;          // weights in a block; 1 for FPx
  int block_bits;     // bits in a block; for FPx, in a code
  int exponent_bits;  // FPx only, else 0
  int mantissa_bits;  // FPx only, else 0
  bool has_row_scales;

  constexpr bool has_encoder() const { return max_weight > 0; }
  constexpr bool is_fpx() const { return exponent_bits > 0; }
  constexpr int exponent_bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr int64_t row_bytes(int64_t in_features) const {
    return (in_features / block * block_bits + 7) / 8;
  }
};

template <class D>
constexpr Format ggml_format(std::string_view name) {
  return {D::kId, D::kMaxWeight, name, D::kBlock, 8 * D::kBytes, 0, 0, D::kHasRowScales};
}

inline constexpr Format kFormats[] = {
#define TQ_GGML(name) ggml_format<Described<FormatId::name>>(#name),
#define TQ_FPX(name, e, m) {FormatId::name, FLT_MAX, #name, 1, 1 + e + m, e, m, true},
    TQ_GGML_FORMATS(TQ_GGML) TQ_FPX_FORMATS(TQ_FPX)
#undef TQ_GGML
#undef TQ_FPX
};

constexpr const Format& format_of(FormatId id) { return kFormats[static_cast<int>(id)]; }

}  // namespace tq
