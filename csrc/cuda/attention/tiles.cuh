// Brings tiles of queries, keys and values into shared memory, as 16-bit numbers of type T.
// Whatever lies past a row's end or the last key is zero.
#pragma once

#include "cuda/attention/decode.cuh"
#include "cuda/attention/work.cuh"

namespace tq::cuda::attention {

template <class T = uint8_t>
__device__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

inline constexpr int kRowThreads = 8;  // that copy one row: 128 bytes at a time

template <Tiling Shape>
__device__ void start_copying_queries(const Arguments& a, const Work& work) {
#pragma unroll 1
  for (int row = threadIdx.x / kRowThreads; row < Shape.rows();
       row += Shape.threads() / kRowThreads) {
    const uint8_t* source = a.query + work.offset(a, a.query_strides, row);
    uint8_t* target = shared_at(row * Shape.row_bytes());
    if ((reinterpret_cast<uintptr_t>(source) | 2 * a.key.dim) % kChunkBytes == 0) {
#pragma unroll
      for (int done = 0; done < 2 * Shape.dim; done += kRowThreads * kChunkBytes) {
        const int byte = done + threadIdx.x % kRowThreads * kChunkBytes;
        ptx::copy_async(target + byte, source + (byte < 2 * a.key.dim ? byte : 0),
                        byte < 2 * a.key.dim);
      }
    } else {
#pragma unroll 1
      for (int i = threadIdx.x % kRowThreads; i < Shape.dim; i += kRowThreads) {
        reinterpret_cast<uint16_t*>(target)[i] =
            i < a.key.dim ? reinterpret_cast<const uint16_t*>(source)[i] : 0;
      }
    }
  }
}

// Rows of blocks are aligned to two bytes at best, so these bytes keep their place within a chunk.
template <int Threads>
__device__ void copy_span(uint8_t* target, const uint8_t* source, int bytes) {
  const int skipped = reinterpret_cast<uintptr_t>(source) % kChunkBytes,
            mine = threadIdx.x % Threads * kChunkBytes;
  source += mine - skipped, target += mine;
  constexpr int kStep = Threads * kChunkBytes;
  int left = skipped + bytes - mine;
  if constexpr (Threads >
                kRowThreads) {  // a whole tile, where the loop would cost more than the copies
#pragma unroll 1
    for (; left >= 3 * kStep + kChunkBytes;
         left -= 4 * kStep, source += 4 * kStep, target += 4 * kStep) {
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::copy_async(target + i * kStep, source + i * kStep);
    }
  }
#pragma unroll 1
  for (; left > 0; left -= kStep, source += kStep, target += kStep) {
    ptx::copy_first_bytes_async(target, source, min(left, kChunkBytes));
  }
}

// The keys, or the values, of one step. `rows` lists where they are stored.
template <DType T, Tiling Shape>
struct KvTile {
  const RowFormat& format;
  const TilePlace& place;
  const uint8_t* const* rows;

  // `left` keys remain, of this step and later ones. Commits one group, even if there are none.
  __device__ void start_copies(int left) const {
    if (left > 0 && place.is_one_span) {
      copy_span<Shape.threads()>(shared_at(place.stage), rows[0],
                                 min(left, Shape.keys()) * format.row_bytes);
    } else if (left > 0) {
      place.is_staged() ? copy_to_stage() : copy_to_tile();
    }
    ptx::commit_copies();
  }

  // From the stage to the tile. Eight neighbouring threads take eight rows, and so all banks.
  __device__ void decode(int keys_left) const {
    constexpr int kRuns = Shape.dim / kKvBlock, kKeysAtOnce = Shape.threads() / kRuns;
    const int run = threadIdx.x / 8 % kRuns,
              first = threadIdx.x / (8 * kRuns) * 8 + threadIdx.x % 8;
    const uint8_t* staged =
        shared_at(place.stage + first * place.stage_stride + run * format.run_bytes);
    uint4* target = shared_at<uint4>(place.tile + first * Shape.row_bytes() + run * 2 * kKvBlock);
#pragma unroll 1
    for (int key = first; key < Shape.keys(); key += kKeysAtOnce) {
      const uint8_t* source =
          staged + reinterpret_cast<uintptr_t>(rows[place.is_one_span ? 0 : key]) % kChunkBytes;
      const int left = key < keys_left ? format.dim - run * kKvBlock : 0;
      if (format.is_quantized && left > 0) {
        decode_block(source, target);
      } else {
        convert_floats(source, left, target);
      }
      staged += kKeysAtOnce * place.stage_stride;
      target += kKeysAtOnce * Shape.row_bytes() / kChunkBytes;
    }
  }

 private:
  static constexpr int kRowsAtOnce = Shape.threads() / kRowThreads;

  __device__ void copy_to_tile() const {
    const int mine = threadIdx.x % kRowThreads * kChunkBytes;
#pragma unroll
    for (int done = 0; done < Shape.keys(); done += kRowsAtOnce) {
      const int key = done + threadIdx.x / kRowThreads;
      const uint8_t* source = rows[key];
      const int bytes = source ? format.row_bytes : 0;
#pragma unroll
      for (int byte = 0; byte < 2 * Shape.dim; byte += kRowThreads * kChunkBytes) {
        ptx::copy_async(shared_at(place.tile + key * Shape.row_bytes() + byte + mine),
                        source + byte + mine, byte + mine < bytes);
      }
    }
  }

  __device__ void copy_to_stage() const {
#pragma unroll 1
    for (int key = threadIdx.x / kRowThreads; key < Shape.keys() && rows[key]; key += kRowsAtOnce) {
      copy_span<kRowThreads>(shared_at(place.stage + key * place.stage_stride), rows[key],
                             format.row_bytes);
    }
  }

  template <class Number>
  __device__ static uint4 rounded(Number number) {
    return {ptx::round_pair<T>(number(0), number(1)), ptx::round_pair<T>(number(2), number(3)),
            ptx::round_pair<T>(number(4), number(5)), ptx::round_pair<T>(number(6), number(7))};
  }

  __device__ void decode_block(const uint8_t* source, uint4* target) const {
    const BlockCodes<Memory::shared> block(format, source);
    if (format.has_offset) {
#pragma unroll
      for (int eight = 0; eight < 4; ++eight)
        target[eight] =
            rounded([&](int i) { return block.scaled(8 * eight + i) + block.offset(); });
    } else {
#pragma unroll
      for (int eight = 0; eight < 4; ++eight)
        target[eight] = rounded([&](int i) { return block.scaled(8 * eight + i); });
    }
  }

  __device__ void convert_floats(const uint8_t* source, int left, uint4* target) const {
    constexpr DType kOther = T == DType::f16 ? DType::bf16 : DType::f16;
    const bool is_aligned =
        reinterpret_cast<uintptr_t>(source) % kChunkBytes == 0 && format.dtype != T;
#pragma unroll 1
    for (int eight = 0; eight < 4; ++eight, left -= 8) {
      if (left <= 0) {
        target[eight] = {};
      } else if (left < 8 || !is_aligned) {
#pragma unroll 1
        for (int i = 0; i < 8; ++i) {
          reinterpret_cast<uint16_t*>(target + eight)[i] =
              from_float<T>(i < left ? load_float(source, format.dtype, 8 * eight + i) : 0);
        }
      } else if (format.dtype == DType::f32) {
        const float4 low = reinterpret_cast<const float4*>(source)[2 * eight],
                     high = reinterpret_cast<const float4*>(source)[2 * eight + 1];
        const float numbers[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        target[eight] = rounded([&](int i) { return numbers[i]; });
      } else {
        const uint4 chunk = reinterpret_cast<const uint4*>(source)[eight];
        const uint32_t pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        target[eight] =
            rounded([&](int i) { return to_float<kOther>(pairs[i / 2] >> i % 2 * 16); });
      }
    }
  }
};

// A hidden value has a weight of zero, and an MMA would make NaN of that if the value is not
// finite. So such values are zeroed and their keys marked, and a row that does weigh one is given
// the NaN.
template <DType T, Tiling Shape>
__device__ void scrub_values(uint8_t* tile, uint16_t* spoiled) {
  constexpr uint32_t kExponents = T == DType::f16 ? 0x7c007c00 : 0x7f807f80, kCarries = 0x80008000;
  constexpr int kChunks = 2 * Shape.dim / kChunkBytes;
  const auto carries = [](uint32_t pair) { return (pair & kExponents) + (kCarries - kExponents); };
#pragma unroll 2
  for (unsigned item = threadIdx.x; item < Shape.keys() * kChunks; item += Shape.threads()) {
    uint4& chunk = *reinterpret_cast<uint4*>(tile + item / kChunks * Shape.row_bytes() +
                                             item % kChunks * kChunkBytes);
    const uint4 pairs = chunk;
    if ((carries(pairs.x) | carries(pairs.y) | carries(pairs.z) | carries(pairs.w)) & kCarries) {
      chunk = {};
      atomicOr(reinterpret_cast<uint32_t*>(spoiled) + item / kChunks / 2,
               0x7fffu << item / kChunks % 2 * 16);
    }
  }
}

// The mask of one step as floats, so that the unrolled code that applies it knows no mask types.
template <Tiling Shape>
__device__ void load_bias(const Arguments& a, const Work& work, int first_key) {
  const int count = (is_same_for_all_rows(a.mask) ? 1 : work.rows) * Shape.keys();
  const int key = threadIdx.x % Shape.keys(), stored = min(first_key + key, work.end_key - 1);
  static_assert(Shape.threads() % Shape.keys() == 0);
#pragma unroll 4
  for (int item = threadIdx.x; item < count; item += Shape.threads()) {
    const int row = unsigned(item) / Shape.keys();
    shared_at<float>(a.layout.bias)[row * Shape.bias_stride() + key] =
        mask_bias(a.mask, shared_at<Row>(a.layout.rows)[row].mask_offset, stored);
  }
}

}  // namespace tq::cuda::attention
