// The table of weight formats: what every back end needs to know of each one's canonical layout.
#pragma once

#include <cstdint>
#include <string_view>

namespace tq {

// X(name, weights in a block, bytes in a block)
#define TQ_GGML_FORMATS(X) \
  X(q4_0, 32, 18)          \
  X(q4_1, 32, 20)          \
  X(q5_0, 32, 22)          \
  X(q5_1, 32, 24)          \
  X(q8_0, 32, 34)          \
  X(iq4_nl, 32, 18)        \
  X(mxfp4, 32, 17)         \
  X(q2_k, 256, 84)         \
  X(q3_k, 256, 110)        \
  X(q4_k, 256, 144)        \
  X(q5_k, 256, 176)        \
  X(q6_k, 256, 210)        \
  X(iq4_xs, 256, 136)

// X(name, exponent bits, mantissa bits)
#define TQ_FPX_FORMATS(X) \
  X(fp3_e1m1, 1, 1)       \
  X(fp3_e2m0, 2, 0)       \
  X(fp4_e1m2, 1, 2)       \
  X(fp4_e2m1, 2, 1)       \
  X(fp4_e3m0, 3, 0)       \
  X(fp5_e1m3, 1, 3)       \
  X(fp5_e2m2, 2, 2)       \
  X(fp5_e3m1, 3, 1)       \
  X(fp5_e4m0, 4, 0)       \
  X(fp6_e1m4, 1, 4)       \
  X(fp6_e2m3, 2, 3)       \
  X(fp6_e3m2, 3, 2)       \
  X(fp6_e4m1, 4, 1)       \
  X(fp7_e1m5, 1, 5)       \
  X(fp7_e2m4, 2, 4)       \
  X(fp7_e3m3, 3, 3)       \
  X(fp7_e4m2, 4, 2)

enum class FormatId {
#define TQ_ID(name, ...) name,
  TQ_GGML_FORMATS(TQ_ID) TQ_FPX_FORMATS(TQ_ID)
#undef TQ_ID
};

// A canonical GGML row is its blocks, as in a GGUF file. A canonical FPx row is a little-endian
// bit stream, padded with zeros to whole bytes: code k is bits [k * b, (k + 1) * b), and reads
// sign, exponent, mantissa from the top. Each FPx row has one FP32 scale, kept in a second tensor.
struct Format {
  FormatId id;
  std::string_view name;
  int block;          // weights in a block; 1 for FPx
  int block_bits;     // bits in a block; for FPx, in a code
  int exponent_bits;  // FPx only, else 0
  int mantissa_bits;  // FPx only, else 0

  constexpr bool is_fpx() const { return exponent_bits > 0; }
  constexpr int exponent_bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr int64_t row_bytes(int64_t in_features) const {
    return (in_features / block * block_bits + 7) / 8;
  }
};

inline constexpr Format kFormats[] = {
#define TQ_GGML(name, block, bytes) {FormatId::name, #name, block, 8 * bytes, 0, 0},
#define TQ_FPX(name, e, m) {FormatId::name, #name, 1, 1 + e + m, e, m},
    TQ_GGML_FORMATS(TQ_GGML) TQ_FPX_FORMATS(TQ_FPX)
#undef TQ_GGML
#undef TQ_FPX
};

constexpr const Format& format_of(FormatId id) { return kFormats[static_cast<int>(id)]; }

}  // namespace tq
