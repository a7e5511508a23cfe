// A GGML format as data: where a block keeps its fields, and so how large a packed tile is.
// A weight is scale * code + offset, and a group of 16 or 32 shares the two.
#pragma once

#include <cstdint>

#include "formats/formats.h"

namespace tq::cuda::ggml {

// Numbers of `width` bits from byte `offset` on. Each `run` bytes hold as many numbers in their
// lowest bits, then as many above those, and so on.
struct Field {
  int offset = 0, width = 0, run = 1, first = 0;
  int first_bit = 0, stride = 0, four_stride = 0;  // see `spaced`

  constexpr int bit(int index) const {
    if (four_stride) return 8 * offset + first_bit + index % 4 * stride + index / 4 * four_stride;
    index += first;
    if (width >= 8) return 8 * offset + index * width;
    const int in_run = run * 8 / width, within = index % in_run;
    return 8 * (offset + index / in_run * run + within % run) + within / run * width;
  }
};

// Numbers `stride` bits apart or, if that is given, in fours that are `four_stride` bits apart.
constexpr Field spaced(int offset, int first_bit, int width, int stride, int four_stride = 0) {
  return {offset, width, 1, 0, first_bit, stride, four_stride ? four_stride : 4 * stride};
}

// An integer in up to two pieces. It stands for its value less `zero`, or is an int8.
struct Number {
  Field low, high;
  int zero = 0;

  constexpr int bits() const { return low.width + high.width; }
};

// The int8 that each 4-bit code stands for, four to a word.
struct Table {
  uint32_t words[4] = {};

  constexpr Table() = default;
  explicit constexpr Table(const int8_t (&values)[16]) {
    for (int i = 0; i < 16; ++i) words[i / 4] |= uint32_t(values[i] & 0xff) << 8 * (i % 4);
  }
  constexpr bool exists() const { return words[0] != 0; }
};

// Codes that are looked up, eight at a time: a digit from the codebook, and a sign in bit 3.
struct Octets {
  Number index;     // into the codebook, with 8 low bits
  int indices = 0;  // of an octet
  Field signs;      // of an octet: 8; or 7, and their parity; or 1 for all

  constexpr bool exist() const { return indices > 0; }
  constexpr bool share_a_sign() const { return signs.width == 1; }
  // What an octet has beyond whole bytes, once it is packed.
  constexpr int spare_bits() const { return indices * index.high.width + share_a_sign(); }
  constexpr int bytes() const { return indices + !share_a_sign(); }
};

// Codes that are the digits of byte / 256 in base 3. Each run of bytes gives its first digits, then
// its second, and so on.
struct Trits {
  struct {
    int bytes = 0, digits = 0;
  } runs[3];

  constexpr bool exist() const { return runs[0].bytes > 0; }
};

struct Layout {
  Number code;  // for octets and trits, only its width and its zero
  // FP16 numbers, or of 8 bits. With `factors` they are integers instead, if there are any, which
  // those multiply, and the offset is subtracted.
  Number scale, offset;
  int factors = -1;  // the byte where a block of 256 has an FP16 for scales, then one for offsets
  int group = 32;
  bool sixes = false;  // twelve bytes of 6-bit numbers, which no Field describes; see scale_bit
  Table table{};
  bool is_e4m3 = false;  // or else a scale of 8 bits is an exponent
  float odd_unit = 0;    // if not 0, an integer scale s stands for (2 * s + 1) * odd_unit
  Field factor_nibbles;  // if the factor's bits are scattered
  Octets octets;
  Trits trits;

  constexpr bool has_factors() const { return factors >= 0; }
  constexpr bool has_offsets() const { return offset.bits() > 0; }
  constexpr int kinds() const { return 1 + has_offsets(); }

  // Where a block has bit `bit` of a group's scale or offset.
  constexpr int scale_bit(int index, bool is_offset, int bit) const {
    if (sixes) {
      if (index < 4) return 8 * (4 + 4 * is_offset + index) + bit;
      return bit < 4 ? 8 * (8 + index) + 4 * is_offset + bit
                     : 8 * (4 * is_offset + index) + 2 + bit;
    }
    const Number& n = is_offset ? offset : scale;
    return bit < n.low.width ? n.low.bit(index) + bit : n.high.bit(index) + bit - n.low.width;
  }

  constexpr int factor_bit(int nibble) const {
    return factor_nibbles.width ? factor_nibbles.bit(nibble) : 8 * factors + 4 * nibble;
  }

  // ---- A packed tile of 16 rows by 64 columns; tile.cuh has the diagram.

  constexpr int groups() const { return 64 / group; }
  // Widened if a tile's scales would not be whole 16-byte chunks, as the description must say too.
  constexpr int slot_bits() const {
    int bits = scale.bits();
    while (groups() * kinds() * bits % 8) ++bits;
    return bits;
  }
  constexpr int slot(int row, int index, bool is_offset) const {
    return ((row * groups() + index) * kinds() + is_offset) * slot_bits();
  }
  constexpr int pair_scale_bytes() const { return slot(2, 0, false) / 8; }
  constexpr int code_bytes() const {
    if (octets.exist()) return 16 * (8 * octets.bytes() + octets.spare_bits());
    return trits.exist() ? 208 : 128 * code.bits();
  }
  constexpr int body_bytes() const { return code_bytes() + 8 * pair_scale_bytes(); }
  constexpr int header_bytes() const { return has_factors() ? 16 * 2 * kinds() : 0; }
};

inline constexpr Number kFirstHalf{{0, 16}}, kSecondHalf{{2, 16}}, kSix{{0, 6}};

// What a format's file defines.
template <FormatId Id>
constexpr Layout layout();

// Likewise, if it has octets: the words of its description's codebook.
template <FormatId Id>
inline constexpr const unsigned* kCodebook = nullptr;

inline constexpr Number kLookedUp{{0, 4}};

}  // namespace tq::cuda::ggml
