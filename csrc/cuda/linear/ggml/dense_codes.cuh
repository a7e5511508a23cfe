// The codes of a packed tile where they are not plain bits: a codebook's octets, and trits.
//
// Octets. Lane 4g + t holds four whole octets: its octet w is row 2g + t % 2, from column
// 16w + 8 * (t / 2) on. So each is looked up once, and the four lanes then deal out its bytes.
//
//   words   | a byte of index for each octet | the same again, with two indices | signs, if 7 or 8
//   | spare   for each octet: the high bits of its indices, then the sign that it shares, if any
//
// Sign k of octet w is bit 4k + w, where a shift and a mask join it to its digit.
//
// Trits. A lane holds its own 16 pairs, five in each two bytes, and the last in four spare bits.
#pragma once

#include "cuda/chunks.cuh"
#include "cuda/linear/weight.h"

namespace tq::cuda::ggml {

// In a plane, the byte of a lane's word. No lane has more than one 16-byte load in a row.
constexpr int word_offset(int width, int lane, int word) {
  const int together = std::min(width, 4);
  return 4 * (word / together * together * kWarpSize + lane * together + word % together);
}

template <int Count, class Reader>
__device__ void load_words(uint32_t* words, const uint8_t* source) {
  if constexpr (Count == 1) {
    words[0] = Reader::template at<uint32_t>(source);
  } else if constexpr (Count == 2) {
    const uint2 two = Reader::template at<uint2>(source);
    words[0] = two.x, words[1] = two.y;
  } else if constexpr (Count >= 4) {
    const uint4 four = Reader::template at<uint4>(source);
    words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    load_words<Count - 4, Reader>(words + 4, source + 16 * kWarpSize);
  }
}

// A lane's `Bits` of a plane, with those of its neighbour above them if they share a byte.
template <int Bits, class Reader>
__device__ uint32_t load_spare(const uint8_t* plane, unsigned lane) {
  static_assert(Bits == 4 || Bits == 8 || Bits == 16);
  const uint32_t two = Reader::template at<uint16_t>(plane + lane * Bits / 16 * 2);
  return two >> lane * Bits % 16;
}

// ---- Octets

struct OctetPlace {
  int lane, octet;
};

constexpr OctetPlace octet_place(int row, int column) {
  return {row / 2 * 4 + column / 8 % 2 * 2 + row % 2, column / 16};
}
constexpr int octet_word_bit(int word, int lane) { return 32 * (word * kWarpSize + lane); }
constexpr int octet_spare_bit(const Octets& o, OctetPlace place) {
  return octet_word_bit(o.bytes(), 0) + (4 * place.lane + place.octet) * o.spare_bits();
}

// With digit k in nibble k. L1 keeps it: the largest has 8 KB.
template <FormatId Id>
struct DeviceCodebook {
  static constexpr int kRows = 1 << layout<Id>().octets.index.bits();
  uint32_t rows[kRows] = {};

  constexpr DeviceCodebook() {
    for (int row = 0; row < kRows; ++row) {
      for (int k = 0; k < 8; ++k)
        rows[row] |= (kCodebook<Id>[row] >> (k % 4 * 8 + k / 4 * 4) & 15) << 4 * k;
    }
  }
};

template <FormatId Id>
static __device__ const DeviceCodebook<Id> kDeviceCodebook{};

template <FormatId Id, class Reader>
__device__ void load_octets(uint32_t (&words)[4], const uint8_t* body, unsigned lane) {
  constexpr Octets o = layout<Id>().octets;
#pragma unroll
  for (int word = 0; word < o.bytes(); ++word)
    words[word] = Reader::template at<uint32_t>(body + octet_word_bit(word, 0) / 8 + 4 * lane);
  if constexpr (o.spare_bits() > 0)
    words[3] = load_spare<4 * o.spare_bits(), Reader>(body + octet_spare_bit(o, {}) / 8, lane);
}

// Among four lanes: byte i of lane t becomes byte t of lane i.
__device__ inline uint32_t deal_bytes(uint32_t word, unsigned lane) {
  word = ptx::permute(word, ptx::shuffle_xor(word, 1), lane & 1 ? 0x3715 : 0x6240);
  return ptx::permute(word, ptx::shuffle_xor(word, 2), lane & 2 ? 0x3276 : 0x5410);
}

// From what load_octets gave, to 4-bit codes with pair p in byte p.
template <FormatId Id>
__device__ void expand_octets(uint32_t (&words)[4], unsigned lane) {
  constexpr Octets o = layout<Id>().octets;
  constexpr int kHigh = o.index.high.width;
  const uint32_t stored[4] = {words[0], o.bytes() > 1 ? words[1] : 0, o.bytes() > 2 ? words[2] : 0,
                              o.spare_bits() ? words[3] : 0};
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const uint32_t spare = stored[3] >> w * o.spare_bits();
    uint32_t codes = o.share_a_sign() ? (spare >> kHigh & 1) * 0x88888888
                                      : stored[o.indices] << (3 - w) & 0x88888888;
#pragma unroll
    for (int i = 0; i < o.indices; ++i) {
      const uint32_t high = spare >> i * kHigh & ((1 << kHigh) - 1);
      codes |= kDeviceCodebook<Id>.rows[ptx::permute(stored[i], high, 0x5540 + w)] << 16 * i;
    }
    words[w] = deal_bytes(codes, lane);
  }
}

// ---- Trits

inline constexpr int kTritsInByte = 5, kTritPairs = 15;
inline constexpr int kThirdTritsAt = 4 * kWarpSize, kSpareTritsAt = 6 * kWarpSize;

// In a body, the byte with pairs 5 * set and on. The first two sets share a word.
constexpr int trit_byte(int lane, int set, int is_odd_column) {
  if (set == 2) return kThirdTritsAt + 2 * lane + is_odd_column;
  return 4 * lane + 2 * is_odd_column + set;
}

template <class Reader>
__device__ void load_trits(uint32_t (&words)[2], const uint8_t* body, unsigned lane) {
  words[0] = Reader::template at<uint32_t>(body + 4 * lane);
  words[1] = load_spare<16, Reader>(body + kThirdTritsAt, lane) |
             load_spare<4, Reader>(body + kSpareTritsAt, lane) << 16;
}

// From what load_trits gave, to a plane of 2 bits. Tripling a byte moves its first digit above it.
__device__ inline void expand_trits(uint32_t (&words)[2]) {
  uint32_t sets[3] = {words[0], words[0] >> 8, ptx::permute(words[1], 0, 0x4140)};
  const uint32_t last = (words[1] >> 2 & 0xc000) | (words[1] << 12 & 0xc0000000);
  words[0] = 0, words[1] = last;
#pragma unroll
  for (int pair = 0; pair < kTritPairs; ++pair) {
    uint32_t& bytes = sets[pair / kTritsInByte];
    bytes = (bytes & 0x00ff00ff) * 3;
    words[pair / 8] += ptx::permute(bytes, 0, 0x4341) << pair % 8 * 2;
  }
}

}  // namespace tq::cuda::ggml
