// Brings tiles of queries, keys and values into shared memory, as numbers of type T.
// Whatever lies past a row's end or the last key is zero.
#pragma once

#include "cuda/attention/decode.cuh"
#include "cuda/attention/work.cuh"
#include "cuda/chunks.cuh"

namespace tq::cuda::attention {

template <class T = uint8_t>
__device__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

inline constexpr int kRowThreads = 8;  // that copy one row: 128 bytes at a time

// By the block's first `Threads`. target(row, byte) is where a chunk goes.
template <DType T, Tiling Shape, int Threads, class Target>
__device__ void start_copying_queries(const Arguments& a, const Work& work, Target target) {
  constexpr int kSize = sizeof(Element<T>);
  const int bytes = kSize * a.key.dim;
#pragma unroll 1
  for (int row = threadIdx.x / kRowThreads; row < Shape.rows(); row += Threads / kRowThreads) {
    const uint8_t* source = a.query + work.offset(a, a.query_strides, row);
    if ((reinterpret_cast<uintptr_t>(source) | bytes) % kChunkBytes == 0) {
#pragma unroll
      for (int done = 0; done < Shape.dim_bytes(); done += kRowThreads * kChunkBytes) {
        const int byte = done + threadIdx.x % kRowThreads * kChunkBytes;
        ptx::copy_async(target(row, byte), source + (byte < bytes ? byte : 0), byte < bytes);
      }
    } else {
#pragma unroll 1
      for (int byte = threadIdx.x % kRowThreads * kSize; byte < Shape.dim_bytes();
           byte += kRowThreads * kSize) {
        uint8_t* chunk = target(row, byte - byte % kChunkBytes);
        *reinterpret_cast<Element<T>*>(chunk + byte % kChunkBytes) =
            byte < bytes ? *reinterpret_cast<const Element<T>*>(source + byte) : 0;
      }
    }
  }
}

template <Tiling Shape>
__device__ void note_rows(const Arguments& a, const Work& work) {
  const int row = threadIdx.x;
  if (row >= Shape.rows()) return;
  shared_at<Row>(a.layout.rows)[row] = work.seen_by(a, row);
  if (a.logit_offsets) shared_at<float>(a.layout.offsets)[row] = work.logit_offset(a, row);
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
    constexpr unsigned kRuns = Shape.dim / kKvBlock;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < Shape.keys() * kRuns; item += Shape.threads()) {
      const int run = item / 8 % kRuns, key = item / (8 * kRuns) * 8 + item % 8;
      const int skipped =
          reinterpret_cast<uintptr_t>(rows[place.is_one_span ? 0 : key]) % kChunkBytes;
      const uint8_t* source =
          shared_at(place.stage + key * place.stage_stride + skipped + run * format.run_bytes);
      Element<T>* target =
          shared_at<Element<T>>(place.tile + key * Shape.row_bytes()) + run * kKvBlock;
      const int left = key < keys_left ? format.dim - run * kKvBlock : 0;
      if (format.is_quantized && left > 0) {
        decode_block(source, target);
      } else {
        convert_floats(source, left, target);
      }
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
      for (int byte = 0; byte < Shape.dim_bytes(); byte += kRowThreads * kChunkBytes) {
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

  __device__ void decode_block(const uint8_t* source, Element<T>* target) const {
    const BlockCodes<Memory::shared> block(format, source);
    const auto store_all = [&](auto number) {
#pragma unroll
      for (int first = 0; first < kKvBlock; first += 8) {
        Eight values;
#pragma unroll
        for (int i = 0; i < 8; ++i) values.at[i] = number(first + i);
        store_eight<T>(target, first, values);
      }
    };
    if (format.has_offset)
      return store_all([&](int i) { return block.scaled(i) + block.offset(); });
    store_all([&](int i) { return block.scaled(i); });
  }

  __device__ void convert_floats(const uint8_t* source, int left, Element<T>* target) const {
    const bool is_aligned = reinterpret_cast<uintptr_t>(source) % kChunkBytes == 0;
#pragma unroll 1
    for (int first = 0; first < kKvBlock; first += 8) {
      if (first >= left) {
        store_eight<T>(target, first, {});
      } else if (first + 8 <= left && is_aligned) {
        store_eight<T>(target, first, load_eight(source, format.dtype, first));
      } else {
#pragma unroll 1
        for (int i = first; i < first + 8; ++i)
          target[i] = from_float<T>(i < left ? load_float(source, format.dtype, i) : 0);
      }
    }
  }
};

template <DType T>
__device__ bool is_finite(const uint4& chunk) {
  constexpr uint32_t kCarries = T == DType::f32 ? 0x80000000 : 0x80008000;
  constexpr uint32_t kExponents = T == DType::f32   ? 0x7f800000
                                  : T == DType::f16 ? 0x7c007c00
                                                    : 0x7f807f80;
  const auto carries = [](uint32_t word) { return (word & kExponents) + (kCarries - kExponents); };
  return !((carries(chunk.x) | carries(chunk.y) | carries(chunk.z) | carries(chunk.w)) & kCarries);
}

inline constexpr uint16_t kSpoiled = 0x7fff;  // NaN in both 16-bit types

// A hidden value has a weight of zero, and an MMA would make NaN of that if the value is not
// finite. So such values are zeroed and their keys marked, and a row that does weigh one is given
// the NaN.
template <DType T, Tiling Shape>
__device__ void scrub_values(uint8_t* tile, uint16_t* spoiled) {
  constexpr int kChunks = Shape.dim_bytes() / kChunkBytes;
#pragma unroll 2
  for (unsigned item = threadIdx.x; item < Shape.keys() * kChunks; item += Shape.threads()) {
    uint4& chunk = *reinterpret_cast<uint4*>(tile + item / kChunks * Shape.row_bytes() +
                                             item % kChunks * kChunkBytes);
    if (!is_finite<T>(chunk)) {
      chunk = {};
      atomicOr(reinterpret_cast<uint32_t*>(spoiled) + item / kChunks / 2,
               uint32_t{kSpoiled} << item / kChunks % 2 * 16);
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
