// Decode's loops take a tile one column of blocks at a time. That column of the queries, or of the
// sums, then stays in registers, and stored bytes go from memory to the multiplier.
#include "cpu/attention/kernels/format_kernels.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/attention/kernels/formats.h"

namespace tq::TQ_ISA::attention {
namespace {

constexpr int kCacheLine = 64;

// The vectors of a block that are taken at once; unpacking the others is dead code. With 16-byte
// vectors, as many as kRows rows can keep in half of the registers. With wider ones, a second pass
// costs more than it saves.
template <int kRows>
constexpr int kPart = kLanes > 4 ? kBlockVectors
                                 : std::min<int>(kBlockVectors,
                                                 std::bit_floor<unsigned>(kRegisters / 2 / kRows));

template <class Format, int kBytes>
struct Loops {
  static void read_row(const uint8_t* row, int dim, float* out) {
    for (; dim >= kKvBlock; dim -= kKvBlock, row += kBytes, out += kKvBlock) {
      Floats32 block;
      Format::unpack(row, block);
      TQ_UNROLL for (int i = 0; i < kBlockVectors; ++i) store(out + i * kLanes, block[i]);
    }
    if constexpr (requires { Format::kDType; }) {
      for (int i = 0; dim > 0 && i < kKvBlock; i += kLanes) {
        constexpr DType kType = Format::kDType;
        store(out + i, i < dim ? load_floats<kType>(row + i * kSize<kType>, dim - i) : F32{});
      }
    }
  }

  // Fetches the next tile a block at a time, in the order of memory and not that of the columns.
  class Fetcher {
   public:
    TQ_INLINE explicit Fetcher(const StoredTile& tile)
        : rows_(tile.ahead), row_bytes_(tile.blocks * kBytes) {}

    TQ_INLINE void advance() {
      const uintptr_t block = reinterpret_cast<uintptr_t>(*rows_) + offset_;
      TQ_UNROLL for (int last = kBytes - 1; last >= 0; last -= kCacheLine) prefetch(block + last);
      offset_ += kBytes;
      if (offset_ == row_bytes_) offset_ = 0, ++rows_;
    }

   private:
    const uint8_t* const* rows_;
    int row_bytes_, offset_ = 0;
  };

  // Calls visit(block, first vector) over a row, in parts of kPart<kRows> vectors.
  template <int kRows, class Visit>
  static TQ_INLINE void for_each_part(int blocks, Visit visit) {
    for (int block = 0; block < blocks; ++block) {
      TQ_UNROLL for (int first = 0; first < kBlockVectors; first += kPart<kRows>)
          visit(block, first);
    }
  }

  template <int kRows>
  static void score(StoredTile keys, const float* queries, int64_t stride, Products* products) {
    Fetcher fetcher(keys);
    for_each_part<kRows>(keys.blocks, [&](int block, int first) TQ_INLINE_LAMBDA {
      F32 query[kRows][kPart<kRows>];
      for_each_sum(query, [&](int r, int v) TQ_INLINE_LAMBDA {
        query[r][v] = load<F32>(queries + r * stride + block * kKvBlock + (first + v) * kLanes);
      });
      for (int i = 0; i < keys.count; ++i) {
        Floats32 key;
        if (first == 0) fetcher.advance();
        Format::unpack(keys.rows[i] + block * kBytes, key);
        TQ_UNROLL for (int r = 0; r < kRows; ++r) {
          F32 sum = products[r][i];
          TQ_UNROLL for (int v = 0; v < kPart<kRows>; ++v) sum =
              fma(query[r][v], key[first + v], sum);
          products[r][i] = sum;
        }
      }
    });
  }

#ifdef TQ_WIDENS_TO_SHORTS
  // A block's products are exact integers, and no key becomes floats.
  template <int kRows>
  static void score_shorts(StoredTile keys, const float* queries, int64_t stride,
                           Products* products) {
    constexpr int kVectors = kBlockVectors / 2;
    static_assert(int64_t{2 * kVectors} * 128 * INT16_MAX <= INT32_MAX);
    for (int i = 0; i < keys.count; ++i) {
      F32 sums[kRows] = {};
      const uint8_t* key = keys.rows[i];
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(keys.ahead[i]);
      for (int block = 0; block < keys.blocks; ++block, key += kBytes) {
        prefetch(ahead + block * kBytes + kBytes - 1);
        const F32 scale = half_at(key);
        U32 codes[kVectors];
        TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
          codes[v] = signed_shorts(key + Format::F::kCodesAt + 2 * kLanes * v);
        }
        TQ_UNROLL for (int r = 0; r < kRows; ++r) {
          const float* query = queries + r * stride + block * kKvBlock / 2;
          I32 sum{};
          TQ_UNROLL for (int v = 0; v < kVectors; ++v) {
            sum = add_pair_products(sum, codes[v], load<U32>(query + v * kLanes));
          }
          sums[r] = fma(convert<F32>(sum), scale, sums[r]);
        }
      }
      TQ_UNROLL for (int r = 0; r < kRows; ++r) products[r][i] += sums[r];
    }
  }
#endif

  template <int kRows>
  static void weigh(StoredTile values, const Weights* weights, const float* decays, float* sums,
                    int64_t stride) {
    Fetcher fetcher(values);
    for_each_part<kRows>(values.blocks, [&](int block, int first) TQ_INLINE_LAMBDA {
      F32 added[kRows][kPart<kRows>] = {};
      for (int i = 0; i < values.count; ++i) {
        Floats32 value;
        if (first == 0) fetcher.advance();
        const uint8_t* stored = values.rows[i] + block * kBytes;
        F32 scale = splat(1);
        if constexpr (Format::kIsBytes &&
                      kRows < kPart<kRows>) {  // fewer weights than values to scale
          scale = half_at(stored);
          Format::unpack_unscaled(stored, value);
        } else {
          Format::unpack(stored, value);
        }
        for_each_sum(added, [&](int r, int v) TQ_INLINE_LAMBDA {
          added[r][v] = fma(scale * weights[r][i], value[first + v], added[r][v]);
        });
      }
      for_each_sum(added, [&](int r, int v) TQ_INLINE_LAMBDA {
        float* sum = sums + r * stride + block * kKvBlock + (first + v) * kLanes;
        store(sum, fma(load<F32>(sum), splat(decays[r]), added[r][v]));
      });
    });
  }

  static constexpr FormatKernels kernels() {
    FormatKernels all{.read_row = read_row,
                      .score = {score<1>, score<2>, score<3>, score<4>},
                      .weigh = {weigh<1>, weigh<2>, weigh<3>, weigh<4>}};
#ifdef TQ_WIDENS_TO_SHORTS
    if constexpr (Format::kIsBytes) {
      std::ranges::copy(
          std::array{score_shorts<1>, score_shorts<2>, score_shorts<3>, score_shorts<4>},
          all.score_shorts);
    }
#endif
    return all;
  }
};

}  // namespace

constinit const FormatKernels kFormatKernels[] = {
#define TQ_FLOATS(name) Loops<FloatFormat<DType::name>, kKvBlock * kSize<DType::name>>::kernels(),
#define TQ_BLOCKS(name) \
  Loops<BlockFormat<FormatId::name>, Described<FormatId::name>::kBytes>::kernels(),
    TQ_KV_FLOAT_FORMATS(TQ_FLOATS) TQ_KV_BLOCK_FORMATS(TQ_BLOCKS)
#undef TQ_FLOATS
#undef TQ_BLOCKS
};

}  // namespace tq::TQ_ISA::attention
