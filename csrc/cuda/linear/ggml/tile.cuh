// The inside of a packed GGML tile. Lane 4g + t holds the codes of rows 2g and 2g + 1, as the 16
// pairs of four A fragments: pair 2j + r is row 2g + r at columns 8j + 2t and 8j + 2t + 1.
//
//   body     low bits of the codes | their high bits, if any | scales and offsets of each row pair
//   header   the FP16 factors of each row pair
//
// A plane of w bits a code has w words a lane. A pair lies at the same place in the two halves of
// a word, so that a shift and a mask give both codes:
//
//   4 bits, word 0:   | 3 | 2 | 1 | 0 | 3 | 2 | 1 | 0 |
//                       odd columns     even columns
//
// Octets and trits are stored as dense_codes.cuh says, and become such a plane in registers.
#pragma once

#include "cuda/formats/common/bytes.cuh"
#include "cuda/linear/ggml/dense_codes.cuh"

namespace tq::cuda::ggml {

// In a plane, the first bit of a code.
constexpr int code_bit(int width, int row, int column) {
  const int bit = (column / 8 * 2 + row % 2) * width;
  return 8 * word_offset(width, row / 2 * 4 + column % 8 / 2, bit / 16) + bit % 16 +
         column % 2 * 16;
}

// In a body, byte `byte` of a row pair's scales. Whole words come first, so that they are aligned.
constexpr int scale_byte(const Layout& d, int pair, int byte) {
  const int whole = d.pair_scale_bytes() / 4 * 4;
  return d.code_bytes() +
         (byte < whole ? pair * whole + byte : 8 * whole + pair * 2 + byte - whole);
}

// An offset meets the sum of its group's x, which is a product with ones.
template <DType T>
__device__ void add_up_x(float (&x_sums)[4], uint32_t b0, uint32_t b1) {
  constexpr uint32_t kOnes = T == DType::f16 ? 0x3c003c00 : 0x3f803f80;
  const uint32_t ones[4] = {kOnes, kOnes, kOnes, kOnes};
  ptx::mma<T>(x_sums, ones, b0, b1);
}

// One lane's share of a tile. All indices must be known when it is compiled.
template <FormatId Id>
class LaneTile {
  static constexpr Layout kFormat = layout<Id>();
  static constexpr int kLow = kFormat.code.low.width, kHigh = kFormat.code.high.width;
  static constexpr bool kIsDense = kFormat.octets.exist() || kFormat.trits.exist();
  static constexpr int kScaleBytes = kFormat.pair_scale_bytes(), kKinds = kFormat.kinds();

 public:
  // An offset can take BF16's 128 off the codes for free. That costs the sums a few of their 24
  // bits, which a BF16 result does not show.
  template <DType T>
  static constexpr bool kOffsetTakesPower = kKinds == 2 && T == DType::bf16;

  __device__ void load(const uint8_t* body, const uint8_t* header, unsigned lane) {
    load_codes<Read>(body, lane);
    load_scales<Read>(body, header, lane);
    expand_codes(lane);
  }

  template <class Reader>
  __device__ void load_codes(const uint8_t* body, unsigned lane) {
    if constexpr (kFormat.octets.exist()) load_octets<Id, Reader>(low_, body, lane);
    if constexpr (kFormat.trits.exist()) load_trits<Reader>(low_, body, lane);
    if constexpr (!kIsDense) load_words<kLow, Reader>(low_, body + word_offset(kLow, lane, 0));
    if constexpr (kHigh > 0)
      load_words<kHigh, Reader>(high_, body + 128 * kLow + word_offset(kHigh, lane, 0));
  }

  // Once, after load_codes. The whole warp must call it.
  __device__ void expand_codes(unsigned lane) {
    if constexpr (kFormat.octets.exist()) expand_octets<Id>(low_, lane);
    if constexpr (kFormat.trits.exist()) expand_trits(low_);
  }

  template <class Reader>
  __device__ void load_scales(const uint8_t* body, const uint8_t* header, unsigned lane) {
    constexpr Layout d = kFormat;
    load_words<kScaleBytes / 4, Reader>(scales_, body + scale_byte(d, lane / 4, 0));
    if constexpr (kScaleBytes % 4) {
      scales_[kScaleBytes / 4] =
          Reader::template at<uint16_t>(body + scale_byte(d, lane / 4, kScaleBytes - 2));
    }
    if constexpr (d.has_factors())
      load_words<kKinds, Reader>(factors_, header + lane / 4 * 4 * kKinds);
  }

  // Makes the first 32 columns of these, and spoils the others.
  __device__ void move_to_front(int half) {
    constexpr Layout d = kFormat;
    drop_bits<(kLow > 1 ? 16 * kLow : 8)>(low_, half);
    if constexpr (kHigh > 0) drop_bits<(kHigh > 1 ? 16 * kHigh : 8)>(high_, half);
    if constexpr (kScaleBytes > 0) drop_bits<d.slot(0, d.groups() / 2, false)>(scales_, half);
  }

  // Two codes less `Less`, as exact integers of type T; or with the power of kPowers still added.
  template <DType T, bool KeepsPower = false, int Less = 0>
  __device__ uint32_t pair(int index) const {
    constexpr Layout d = kFormat;
    static_assert(Less == 0 || (kLow < 8 && !d.table.exists()));
    uint32_t codes = low_[index * kLow / 16] >> index * kLow % 16;
    if constexpr (d.table.exists()) {
      const uint2 bytes = look_up(d.table, low_[index / 4]);
      const int i = index % 4;  // an octet's pair shares a byte
      codes = ptx::permute(bytes.x, bytes.y, kIsDense ? 0x0100 + 0x0202 * i : 0x0400 + 0x0101 * i);
    }
    if constexpr (kLow < 8 && !d.table.exists()) {
      // FP16 also has room for a code four bits higher, under a smaller power, which saves a shift.
      const int bit = index * kLow % 16,
                raised = T == DType::f16 && kLow + kHigh <= 6 ? bit & 4 : 0;
      const uint32_t power = kPowers<T> - (raised << 10) * kBoth;
      uint32_t biased = ptx::mask_xor(low_[index * kLow / 16] >> (bit - raised),
                                      (((1 << kLow) - 1) << raised) * kBoth, power);
      if constexpr (kHigh > 0) {
        const uint32_t word = high_[index * kHigh / 16];
        const int from = index * kHigh % 16, to = kLow + raised;
        const uint32_t moved = from > to ? word >> (from - to) : word << (to - from);
        biased = ptx::mask_xor(moved, (((1 << kHigh) - 1) << to) * kBoth, biased);
      }
      return KeepsPower
                 ? biased
                 : ptx::subtract_pair<T>(biased, power + ((d.code.zero + Less) << raised) * kBoth);
    } else {
      return signed_pair<T>(codes);
    }
  }

  // `row` is 0 or 1.
  __device__ float scale(int row, int group) const { return number(row, group, false); }
  __device__ float offset(int row, int group) const { return number(row, group, true); }

  // For codes of type T that keep their power if kOffsetTakesPower.
  template <DType T>
  __device__ float offset_for(int row, int group) const {
    return kOffsetTakesPower<T> ? fmaf(-128, scale(row, group), offset(row, group))
                                : offset(row, group);
  }

 private:
  template <int Bits, int Count>
  __device__ static void drop_bits(uint32_t (&words)[Count], bool is_wanted) {
#pragma unroll
    for (int i = 0; i + Bits / 32 < Count; ++i) {
      const int from = i + Bits / 32;
      const uint32_t next = from + 1 < Count ? words[from + 1] : 0;
      const uint32_t moved =
          Bits % 32 ? ptx::shift_right(words[from], next, Bits % 32) : words[from];
      words[i] = is_wanted ? moved : words[i];
    }
  }

  __device__ static float half_at(const uint32_t* words, int bit) {
    return ptx::f16_to_float(words[bit / 32] >> bit % 32);
  }

  __device__ float number(int row, int group, bool is_offset) const {
    constexpr Layout d = kFormat;
    const int bit = d.slot(row, group, is_offset);
    if constexpr (d.has_factors()) {
      const float factor = half_at(factors_, 16 * (row * kKinds + is_offset));
      if constexpr (d.scale.bits() == 0) return factor;
      if constexpr (d.odd_unit != 0) return integer(bit) * (2 * d.odd_unit * factor);
      return integer(bit) * (is_offset ? -factor : factor);
    } else if constexpr (d.is_e4m3) {  // as FP16 it is 2^-8 of its value, and the codes are doubled
      const uint32_t byte = scales_[bit / 32] >> bit % 32 & 0xff;
      return byte == 0x7f ? 0 : 128 * ptx::f16_to_float((byte & 0x7f) << 7);
    } else if constexpr (d.scale.bits() == 16) {
      return half_at(scales_, bit);
    } else {  // 2^(exponent - 128), of which the first two are subnormal
      const uint32_t exponent = scales_[0] >> bit & 0xff;
      return __uint_as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
    }
  }

  // As `pair`, in FP32, whose mantissa is wide enough to take most fields where they lie. An
  // odd scale comes with a half added.
  __device__ float integer(int bit) const {
    constexpr int kBits = kFormat.scale.bits(), kFlip = kBits == 8 ? 128 : 0;
    constexpr int kZero = kFormat.scale.zero + kFlip;
    constexpr int kShift = 16;
    uint32_t word = scales_[bit / 32];
    int place = bit % 32;
    if (place + kBits > 23) {
      word = ptx::shift_right(word, bit / 32 + 1 < kScaleWords ? scales_[bit / 32 + 1] : 0, kShift);
      place -= kShift;
    }
    const uint32_t power = (127 + 23 - place) << 23;
    return __uint_as_float(
               ptx::mask_xor(word, ((1 << kBits) - 1) << place, power | kFlip << place)) -
           (float((1 << (23 - place)) + kZero) - (kFormat.odd_unit != 0 ? 0.5f : 0));
  }

  static constexpr int kScaleWords = std::max(ceil_div(kScaleBytes, 4), 1);
  uint32_t low_[kLow], high_[kHigh ? kHigh : 1], scales_[kScaleWords], factors_[kKinds];
};

}  // namespace tq::cuda::ggml
