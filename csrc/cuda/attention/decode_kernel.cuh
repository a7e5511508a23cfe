// Attention for one token of each sequence, from a cache of the query's type, q8_0 or q4_0.
//
// It is bound by memory. Each warp takes a run of the block's keys, 16 a step, and meets no other
// until the end. Stored bytes come through its own ring, since cp.async keeps more in flight than
// registers could, and a block of 34 bytes suits no wide load. From there they go straight into MMA
// fragments; see stored_rows.cuh. A block's rows are heads of one query, so all see the same keys.
#pragma once

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/merge.cuh"
#include "cuda/attention/stored_rows.cuh"
#include "cuda/attention/tiles.cuh"
#include "cuda/scaling.cuh"

namespace tq::cuda::attention {

// Walks a warp's keys in steps, each within one page.
class KeyCursor {
 public:
  __device__ KeyCursor(const Arguments& a, const Work& work, int warps) {
    const int each = round_up(ceil_div(max(work.end_key - work.first_key, 0), warps), kStepKeys);
    key = work.first_key + threadIdx.x / kWarpSize * each;
    end_ = min(key + each, work.end_key);
    page = unsigned(key) / page_size(a), place = unsigned(key) % page_size(a);
  }

  // None or fewer, at the end.
  __device__ int count(const Arguments& a) const {
    return min(min(kStepKeys, end_ - key), page_size(a) - place);
  }

  __device__ void advance(const Arguments& a) {
    const int keys = max(count(a), 0);
    key += keys, place += keys;
    if (place == page_size(a)) place = 0, ++page;
  }

  int key, page, place;  // `page` indexes the table

 private:
  __device__ static int page_size(const Arguments& a) {
    return a.is_paged() ? max(a.paging.page_size, 1) : INT32_MAX;
  }

  int end_;
};

template <Tiling Shape>
class WarpRing {
 public:
  __device__ WarpRing(const Arguments& a, const Work& work)
      : a_(a), work_(work), next_(a, work, Shape.key_warps) {
    look_up_page();
  }

  __device__ static uint8_t* memory(const Arguments& a, int warp) {
    return shared_at(warp * kDecodeStages * a.layout.slot);
  }

  // For each step in turn. Those past the end commit an empty group.
  __device__ void start_copies(int stage) {
    skipped_ >>= 8;
    if (const int count = next_.count(a_); count > 0) {
      if (!keys_ || next_.place == 0) {
        const int64_t page = a_.is_paged() ? checked_page(a_, page_) : work_.sequence;
        keys_ = a_.key.row(page, work_.kv_head, next_.place);
        values_ = a_.value.row(page, work_.kv_head, next_.place);
      }
      const int skipped =
          copy(slot(stage), keys_, a_.key, a_.key_format, count) |
          copy(slot(stage) + a_.layout.value.stage, values_, a_.value, a_.value_format, count) << 4;
      skipped_ |= skipped << 8 * (kDecodeStages - 1);
      next_.advance(a_);
      if (next_.place == 0) look_up_page();
    }
    ptx::commit_copies();
  }

  // Of the oldest step that has been started.
  __device__ const uint8_t* keys(int stage) const { return slot(stage) + skipped_ % 16; }
  __device__ const uint8_t* values(int stage) const {
    return slot(stage) + a_.layout.value.stage + skipped_ / 16 % 16;
  }

 private:
  __device__ uint8_t* slot(int stage) const {
    return memory(a_, threadIdx.x / kWarpSize) + stage * a_.layout.slot;
  }

  // A step ahead, so that nothing waits for it.
  __device__ void look_up_page() {
    if (a_.is_paged() && next_.count(a_) > 0) page_ = a_.paging.table(work_.sequence, next_.page);
  }

  // Moves `rows` on, and gives the place of the first within its chunk.
  __device__ static int copy(uint8_t* target, const uint8_t*& rows, const Cache& cache,
                             const RowFormat& format, int count) {
    const uint8_t* source = rows;
    rows += kStepKeys * cache.row_stride;  // a shorter step is the last in its page
    if (format.is_quantized) {
      constexpr int kRound = kWarpSize * kChunkBytes;
      constexpr int kMost =
          kStepKeys * BlockRows<DType::f16, Shape.dim, 8>::kRowBytes + kChunkBytes;
      const int skipped = reinterpret_cast<uintptr_t>(source) % kChunkBytes,
                mine = threadIdx.x % kWarpSize * kChunkBytes,
                left = skipped + count * format.row_bytes - mine;
      target += mine, source += mine - skipped;
#pragma unroll
      for (int done = 0; done < kMost; done += kRound) {
        if (done + kChunkBytes <= left) ptx::copy_async(target + done, source + done);
      }
      if (const int rest = left % kRound; left > 0 && rest > 0 && rest < kChunkBytes)
        ptx::copy_first_bytes_async(target + (left - rest), source + (left - rest), rest);
      return skipped;
    }
    constexpr int kChunks = Shape.dim_bytes() / kChunkBytes, kRowsAtOnce = kWarpSize / kChunks;
    const int row = threadIdx.x % kWarpSize / kChunks, byte = threadIdx.x % kChunks * kChunkBytes;
    source += row * cache.row_stride + byte, target += row * Shape.row_bytes() + byte;
#pragma unroll
    for (int done = 0; done < kStepKeys; done += kRowsAtOnce) {
      ptx::copy_async(target + done * Shape.row_bytes(), source, row + done < count);
      source += kRowsAtOnce * cache.row_stride;
    }
    return 0;
  }

  const Arguments& a_;
  const Work& work_;
  KeyCursor next_;
  int64_t page_ = 0;
  const uint8_t *keys_ = nullptr, *values_;
  uint32_t skipped_ = 0;  // a byte for each step in the ring, the oldest lowest
};

// Lane 4g + t has the softmax of the block's rows 2t and 2t + 1.
template <DType T, int Dim>
class WarpDecoding {
 public:
  __device__ WarpDecoding(const Arguments& a, const Work& work) : a_(a) {
    if (T == DType::f16 && a.value_format.is_quantized) units_[0] = units_[1] = 0;
    const bool is_mixed = a.key_format.is_quantized;  // see BlockRows
    const uint32_t* query =
        reinterpret_cast<const uint32_t*>(a.query + work.offset(a, a.query_strides, g()));
#pragma unroll
    for (int step = 0; step < Dim / 16; ++step) {
      const uint32_t first = query[8 * step + (is_mixed ? 2 * t() : t())],
                     second = query[8 * step + (is_mixed ? 2 * t() + 1 : t() + 4)];
      queries_[step][0] = ptx::permute(first, second, is_mixed ? 0x5410 : 0x3210);
      queries_[step][1] = ptx::permute(first, second, is_mixed ? 0x7632 : 0x7654);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) offsets_[i] = work.logit_offset(a, 2 * t() + i);
  }

  // `visible` has a bit for each key.
  __device__ void step(const uint8_t* keys, const uint8_t* values, uint32_t visible) {
    float logits[4] = {}, factors[2];
    with_rows<T, Dim>(a_.key_format, keys, [&](auto rows) { rows.multiply(logits, queries_); });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float logit = (logits[i] + offsets_[i % 2]) * a_.logit_scale;
      if (a_.softcap != 0) logit = a_.softcap * ptx::fast_tanh(logit);
      logits[i] = is_visible(visible, i / 2) ? logit : -kInfinity;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors[i] = softmax_[i].raise_to(over_keys(logits[i], logits[2 + i], Larger()));
      logits[i] = softmax_[i].weight(logits[i]), logits[2 + i] = softmax_[i].weight(logits[2 + i]);
      softmax_[i].total += logits[i] + logits[2 + i];
    }
    with_rows<T, Dim>(a_.value_format, values,
                      [&](auto rows) { add_values(rows, logits, factors, visible); });
  }

  // As rows of `partials`.
  __device__ void hand_over(float* rows) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* row = rows + (2 * t() + i) * (4 + Dim);
      const float total = over_keys(softmax_[i].total, 0, [](float x, float y) { return x + y; });
      if (g() == 0) *reinterpret_cast<float2*>(row) = {softmax_[i].maximum, total};
#pragma unroll
      for (int j = 0; j < Dim / 8; ++j) {
        const int column = a_.value_format.is_quantized
                               ? BlockRows<T, Dim, 8>::column(j / 2, g(), j % 2)
                               : FloatRows<T, Dim>::column(j / 2, g(), j % 2);
        row[4 + column] = sums_[j / 2][j % 2 * 2 + i] * units_[i];
      }
    }
  }

 private:
  struct Larger {
    __device__ float operator()(float x, float y) const { return fmaxf(x, y); }
  };

  __device__ static int g() { return threadIdx.x % kWarpSize / 4; }
  __device__ static int t() { return threadIdx.x % 4; }
  __device__ static bool is_visible(uint32_t visible, int half) {
    return visible >> (g() + 8 * half) & 1;
  }

  template <class F>
  __device__ static float over_keys(float first, float second, F join) {
    float all = join(first, second);
#pragma unroll
    for (int bit = 4; bit < kWarpSize; bit *= 2) all = join(all, ptx::shuffle_xor(all, bit));
    return all;
  }

  // After the first few steps there is seldom a need.
  __device__ void rescale(const float (&factors)[2]) {
    if (!ptx::ballot(factors[0] != 1 || factors[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < Dim / 4; ++i) sums_[i / 4][i % 4] *= factors[i % 2];
  }

  __device__ void add_values(FloatRows<T, Dim> rows, float (&weights)[4], float (&factors)[2],
                             uint32_t visible) {
    rescale(factors);
    rows.add_to(sums_, weights, visible);
  }

  template <int Bits>
  __device__ void add_values(BlockRows<T, Dim, Bits> rows, float (&weights)[4], float (&factors)[2],
                             uint32_t visible) {
    float scales[2][Dim / kKvBlock], largest[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * Dim / kKvBlock; ++i) {
      const float scale = rows.scale(g() + i % 2 * 8, i / 2);
      scales[i % 2][i / 2] = is_visible(visible, i % 2) ? scale : 0;
      largest[i % 2] = fmaxf(largest[i % 2], fabsf(scales[i % 2][i / 2]));
    }
    if constexpr (T == DType::f16) fit_units(weights, factors, largest);
    rescale(factors);
    rows.add_to(sums_, weights, scales);
  }

  // A weight times a scale may be far below FP16's range. So sums are counted in a unit, which puts
  // the largest such product so far near the top of it.
  __device__ void fit_units(float (&weights)[4], float (&factors)[2], const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float peak = over_keys(weights[i] * scales[0], weights[2 + i] * scales[1], Larger());
      const float before = units_[i] * factors[i];
      units_[i] = fmaxf(before, Fp16Scaling::of(fmaxf(peak, 0x1p-64f)).inverse());
      const float inverse = ptx::fast_reciprocal(units_[i]);
      factors[i] = units_[i] == before ? 1 : before * inverse;
      weights[i] *= inverse, weights[2 + i] *= inverse;
    }
  }

  const Arguments& a_;
  uint32_t queries_[Dim / 16][2];
  float offsets_[2], units_[2] = {1, 1}, sums_[Dim / 16][4] = {};
  Softmax softmax_[2];
};

// Merges what the warps have handed over, in their order.
template <Tiling Shape>
__device__ void write_block(const Arguments& a, const Work& work) {
  constexpr int kFours = Shape.dim / 4;
#pragma unroll 1
  for (int item = threadIdx.x; item < work.rows * kFours; item += Shape.threads()) {
    const int block_row = item / kFours, column = item % kFours * 4;
    Partial all;
#pragma unroll
    for (int warp = 0; warp < Shape.key_warps; ++warp) {
      const float* rows = reinterpret_cast<const float*>(WarpRing<Shape>::memory(a, warp));
      all.absorb(Partial::load(rows + block_row * (4 + Shape.dim), column));
    }
    const int64_t row = work.output_row(a, block_row);
    if (work.leaves_partials(a)) {
      all.store(a, row, work.split, column);
    } else {
      float* logsumexp = column == 0 ? a.logsumexp + row : nullptr;
      store_output(a, row, column, all.finish(a, work.head(a, block_row), logsumexp));
    }
  }
}

template <DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(),
                                  kTilings[Index].resident_at(ptx::level()))
    decode_attention_kernel(const __grid_constant__ Arguments a) {
  constexpr Tiling Shape = kTilings[Index];
  static_assert(Shape.warp_keys == kStepKeys);
  if (T == DType::bf16 && ptx::level() < Level::sm80) return;
  follow_earlier_kernels();
  const Work work(a, a.block_rows, Shape.keys());
  if (work.rows <= 0) return;
  WarpRing<Shape> ring(a, work);
#pragma unroll 1
  for (int stage = 0; stage < kDecodeStages - 1; ++stage) ring.start_copies(stage);
  WarpDecoding<T, Shape.dim> warp(a, work);
  Merger(a, work).prepare();

  KeyCursor cursor(a, work, Shape.key_warps);
  const uint8_t* mask = a.mask.data + work.sequence * a.mask.strides.batch;
  const auto lanes_key = [&]() -> uint8_t {  // read a step ahead
    const int lane = threadIdx.x % kWarpSize;
    if (lane >= cursor.count(a)) return false;
    return a.mask.data ? mask[(cursor.key + lane) * a.mask.key_stride] : true;
  };
  uint8_t is_visible = lanes_key();
#pragma unroll 1
  for (int stage = 0; cursor.count(a) > 0; stage = stage + 1 == kDecodeStages ? 0 : stage + 1) {
    ptx::wait_for_copies<kDecodeStages - 2>();
    ptx::sync_warp();  // this stage is whole, and the one before is no longer read
    ring.start_copies(stage == 0 ? kDecodeStages - 1 : stage - 1);
    const uint32_t visible = ptx::ballot(is_visible);
    cursor.advance(a);
    is_visible = lanes_key();
    warp.step(ring.keys(stage), ring.values(stage), visible);
  }
  ptx::sync_warp();
  warp.hand_over(reinterpret_cast<float*>(WarpRing<Shape>::memory(a, threadIdx.x / kWarpSize)));
  ptx::sync_block();
  write_block<Shape>(a, work);
  Merger(a, work).merge();
}

template <DType T>
void launch_decode_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling) {
  with_tiling<Engine::decode>(tiling, [&](auto index) {
    launch<decode_attention_kernel<T, decltype(index)::value>>(queue, grid, a);
  });
}

}  // namespace tq::cuda::attention
