// Quantizes activations to int8, one FP32 scale a block, with the sums that a scheme's offset or
// minimums need. Those sums depend on the token alone, so the kernels get them for a load.
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

template <int kBlock, int kGroups, int kStarts>
struct QuantizedBlock {
  int8_t codes[kBlock];
  float scale;  // NaN if the block holds a NaN or an infinity
  union {
    int32_t starts[kStarts];          // with an offset: Dot::start of each run
    float scaled_sum;                 // with one minimum: scale * the sum of the codes
    int16_t group_sums[2 * kGroups];  // with group minimums: see paired_index
  };
};

// How many activations each of those sums is of.
template <Scheme S>
inline constexpr int kSummed = Dot<S>::kOffset != 0 ? 4 * Dot<S>::kRunSteps : S.group;

template <Scheme S>
using ActivationBlock = QuantizedBlock<S.block, S.groups, S.block / kSummed<S>>;

// Each four group sums are kept in the order 0, 2, 1, 3, which is how a mask and a shift split four
// minimum bytes into pairs of int16.
constexpr int paired_index(int group) { return group / 4 * 4 + group % 2 * 2 + group / 2 % 2; }

// Magnitudes are compared as integers, which ranks NaN above infinity.
template <int kCount>
TQ_INLINE int32_t largest_magnitude_bits(const float* x) {
  I32 largest{};
  TQ_UNROLL for (int i = 0; i < kCount; i += kLanes) {
    largest = max(largest, load<I32>(x + i) & INT32_MAX);
  }
  auto four = fold_to_four(largest, [](auto a, auto b) { return max(a, b); });
  four = max(four, __builtin_shufflevector(four, four, 2, 3, 0, 1));
  return max(four, __builtin_shufflevector(four, four, 1, 0, 3, 2))[0];
}

// x is near scale * round(x * boost * inverse). The boost keeps `inverse` finite for tiny blocks.
struct Rounding {
  float scale;
  float boost;
  float inverse;

  TQ_INLINE I32 codes(const float* x) const { return round_to_int(load<F32>(x) * boost * inverse); }
};

template <int kCount>
TQ_INLINE Rounding block_rounding(const float* x) {
  const int32_t bits = largest_magnitude_bits<kCount>(x);
  const float largest = __builtin_bit_cast(float, bits);
  if (bits >= 0x7f800000) return {__builtin_nanf(""), 0, 0};
  const float boost = largest < 0x1p-100f ? 0x1p64f : 1.0f;
  return {largest / kMaxActivation, boost, largest > 0 ? kMaxActivation / (largest * boost) : 0};
}

template <Scheme S>
void quantize_activations(const float* x, int blocks, uint8_t* prepared) {
  static_assert(!(Dot<S>::kOffset && S.has_minimum), "their sums share a place");
  static_assert(kSummed<S> % kLanes == 0);
  auto* out = reinterpret_cast<ActivationBlock<S>*>(prepared);
  for (int b = 0; b < blocks; ++b, ++out, x += S.block) {
    const Rounding rounding = block_rounding<S.block>(x);
    out->scale = rounding.scale;
    if (rounding.scale != rounding.scale) [[unlikely]] {
      *out = {.scale = rounding.scale};
      continue;
    }
    for (int g = 0; g < S.block / kSummed<S>; ++g) {
      I32 sums{};
      TQ_UNROLL for (int i = 0; i < kSummed<S>; i += kLanes) {
        const I32 codes = rounding.codes(x + g * kSummed<S> + i);
        store(out->codes + g * kSummed<S> + i, low_bytes(codes));
        sums += codes;
      }
      const auto four = fold_to_four(sums, [](auto a, auto b) { return a + b; });
      const int low_pairs = four[0] + four[1], high_pairs = four[2] + four[3];
      if constexpr (Dot<S>::kOffset != 0) {
        out->starts[g] = Dot<S>::start(low_pairs, high_pairs);
      } else if constexpr (S.has_minimum && S.has_group_scales) {
        out->group_sums[paired_index(g)] = low_pairs + high_pairs;
      } else if constexpr (S.has_minimum) {
        out->scaled_sum = rounding.scale * (low_pairs + high_pairs);
      }
    }
  }
}

}  // namespace tq::TQ_ISA
