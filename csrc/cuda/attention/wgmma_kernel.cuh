// Flash attention for many rows on Hopper, after FlashAttention-3 (Shah et al., 2024).
//
// Two warpgroups take 64 rows each. While the tensor cores add up the values of one step, such a
// group takes the softmax of the next. In a third, one thread drives the copy engine, and three
// warps take what is not finite out of the values wherever a row may not see them all.
//
// A tile is slabs of 64 columns, each with swizzled rows of 128 bytes.
#pragma once

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/warp.cuh"
#include "cuda/tensor_map.cuh"

namespace tq::cuda::attention {

struct WgmmaArguments {
  CUtensorMap keys, values;
  Arguments a;
};

// What all three kinds of warp know of the steps. Step s lies in stage s % kWgmmaStages.
template <Tiling Shape>
struct WgmmaSteps {
  static constexpr int kSlabs = Shape.dim_bytes() / kSwizzledRowBytes;
  static constexpr int kSlabBytes = Shape.keys() * kSwizzledRowBytes;
  static constexpr int kScrubbers = 3;
  enum Signal { keys_filled, keys_drained, values_filled, values_scrubbed, values_drained };

  const Arguments& a;
  const Work& work;

  __device__ int count() const {
    return ceil_div(max(work.end_key - work.first_key, 0), Shape.keys());
  }
  __device__ int first_key(int step) const { return work.first_key + step * Shape.keys(); }
  __device__ static int stage(unsigned step) { return step % kWgmmaStages; }
  __device__ static int parity(unsigned step) { return step / kWgmmaStages % 2; }
  __device__ static uint8_t* tile(const TilePlace& place, int step) {
    return shared_at(place.tile + stage(step) * kSlabs * kSlabBytes);
  }
  __device__ uint64_t* barrier(Signal signal, int step) const {
    return shared_at<uint64_t>(a.layout.barriers) + signal * kWgmmaStages + stage(step);
  }
  __device__ uint16_t* spoiled(int step) const {
    return shared_at<uint16_t>(a.layout.spoiled) + stage(step) * Shape.keys();
  }

  __device__ void init() const {
    for (int step = 0; step < kWgmmaStages; ++step) {
      ptx::init_barrier(barrier(keys_filled, step), 1);
      ptx::init_barrier(barrier(values_filled, step), 1);
      ptx::init_barrier(barrier(values_scrubbed, step), kScrubbers);
      ptx::init_barrier(barrier(keys_drained, step), Shape.row_warps);
      ptx::init_barrier(barrier(values_drained, step), Shape.row_warps);
    }
    ptx::fence_for_async_units();
  }

  // For a whole warp.
  __device__ void signal(Signal signal, int step) const {
    if (threadIdx.x % kWarpSize == 0) ptx::arrive(barrier(signal, step));
  }

  __device__ bool is_edge(int step) const {
    const Row* rows = shared_at<Row>(a.layout.rows);
    return first_key(step) < rows[Shape.rows() - 1].first_key ||
           first_key(step) + Shape.keys() > rows[0].end_key;
  }

  // Whether the mask may change a logit, as one of padding seldom does. For a whole warp.
  __device__ bool is_masked(int step) const {
    if (!a.mask.data || !is_same_for_all_rows(a.mask)) return a.mask.data;
    const int64_t offset = shared_at<Row>(a.layout.rows)->mask_offset;
    bool is_so = false;
#pragma unroll
    for (int done = 0; done < Shape.keys(); done += kWarpSize) {
      const int key = first_key(step) + done + threadIdx.x % kWarpSize;
      is_so |= mask_bias(a.mask, offset, min(key, work.keys - 1)) != 0;
    }
    return ptx::ballot(is_so);
  }
};

template <Tiling Shape>
__device__ void copy_step(const WgmmaArguments& p, const WgmmaSteps<Shape>& steps, int step) {
  using Steps = WgmmaSteps<Shape>;
  const auto copy = [&](const CUtensorMap& map, const TilePlace& place, uint64_t* filled) {
    ptx::arrive_expecting(filled, Steps::kSlabs * Steps::kSlabBytes);
#pragma unroll
    for (int slab = 0; slab < Steps::kSlabs; ++slab) {
      ptx::copy_box(Steps::tile(place, step) + slab * Steps::kSlabBytes, &map, filled,
                    slab * (kSwizzledRowBytes / kBoxUnit), steps.first_key(step),
                    steps.work.kv_head, steps.work.sequence);
    }
  };
  const int before = step - kWgmmaStages, parity = Steps::parity(before);
  if (before >= 0) ptx::wait_for_phase(steps.barrier(Steps::keys_drained, before), parity);
  copy(p.keys, p.a.layout.key, steps.barrier(Steps::keys_filled, step));
  if (before >= 0) ptx::wait_for_phase(steps.barrier(Steps::values_drained, before), parity);
  copy(p.values, p.a.layout.value, steps.barrier(Steps::values_filled, step));
}

// As scrub_values, with a thread for each key.
template <DType T, Tiling Shape>
__device__ void scrub_step(const WgmmaSteps<Shape>& steps, int step, int thread) {
  using Steps = WgmmaSteps<Shape>;
  const bool may_hide = steps.is_edge(step) || steps.is_masked(step);
  ptx::wait_for_phase(steps.barrier(Steps::values_filled, step), Steps::parity(step));
#pragma unroll 1
  for (int key = thread; may_hide && key < Shape.keys(); key += Steps::kScrubbers * kWarpSize) {
    bool is_spoiled = false;
#pragma unroll 4
    for (int i = 0; i < 8 * Steps::kSlabs; ++i) {
      uint4& chunk =
          *reinterpret_cast<uint4*>(Steps::tile(steps.a.layout.value, step) +
                                    i / 8 * Steps::kSlabBytes + swizzled_offset(key, i % 8));
      if (!is_finite<T>(chunk)) chunk = {}, is_spoiled = true;
    }
    steps.spoiled(step)[key] = is_spoiled ? kSpoiled : 0;
    if (is_spoiled) ptx::fence_for_async_units();
  }
  ptx::sync_warp();
  steps.signal(Steps::values_scrubbed, step);
}

template <DType T, Tiling Shape>
class Warpgroup {
  using Steps = WgmmaSteps<Shape>;
  using Warp = WarpAttention<T, Shape>;

 public:
  static constexpr int kQuerySlabBytes = Shape.rows() * kSwizzledRowBytes;

  __device__ explicit Warpgroup(const Steps& steps) : steps_(steps), a_(steps.a) {}

  __device__ void run() {
    const int count = steps_.count();
    if (count > 0) {
      start_logits(0);
      ptx::wait_for_wgmma<0>();
      weigh(0);
      prepare_weights(0);
      for (int step = 1; step < count; ++step) {
        start_logits(step);
        start_values(step - 1);
        ptx::wait_for_wgmma<1>();
        weigh(step);
        finish_values(step - 1);
        warp_.rescale(factors_);
        prepare_weights(step);
      }
      start_values(count - 1);
      finish_values(count - 1);
    }
    warp_.write(a_, steps_.work);
  }

 private:
  __device__ void start_logits(int step) {
    uint32_t group = threadIdx.x / kWarpgroup;
    ptx::pin(group);  // or every descriptor of the queries is kept from step to step, and spilled
    const uint8_t *queries = shared_at(ptx::shuffle(group, 0) * 64 * kSwizzledRowBytes),
                  *keys = Steps::tile(a_.layout.key, step);
    // Here the mask's loads can have the logits' registers.
    is_masked_ = steps_.is_masked(step);
    if (is_masked_ && a_.mask.is_boolean)
      Warp::read_hidden(hidden_, a_, steps_.work, steps_.first_key(step));
    ptx::wait_for_phase(steps_.barrier(Steps::keys_filled, step), Steps::parity(step));
    ptx::forget(logits_);
    ptx::fence_wgmma();
    ptx::wgmma_shared<T, false>(logits_[0], {queries}, {keys});
#pragma unroll
    for (int i = 1; i < 4 * Steps::kSlabs; ++i) {
      ptx::wgmma_shared<T, true>(logits_[0], {queries, i / 4 * kQuerySlabBytes + i % 4 * 32},
                                 {keys, i / 4 * Steps::kSlabBytes + i % 4 * 32});
    }
    ptx::commit_wgmma();
  }

  // The wait at its end is a loop, which also keeps ptxas from moving the exponentials below the
  // wait for the values of the step before.
  __device__ void weigh(int step) {
    ptx::pin(logits_);
    steps_.signal(Steps::keys_drained, step);
    if (a_.logit_offsets) Warp::add_offsets(logits_, a_);
    Warp::scale_and_cap(logits_, a_);
    if (is_masked_ && a_.mask.is_boolean) Warp::hide(logits_, hidden_);
    if (is_masked_ && !a_.mask.is_boolean)
      Warp::read_biases(logits_, a_, steps_.work, steps_.first_key(step));
    if (steps_.is_edge(step)) Warp::hide_by_position(logits_, a_, steps_.first_key(step));
    warp_.weigh(logits_, factors_);
    ptx::pin(logits_);
    ptx::wait_for_phase(steps_.barrier(Steps::values_scrubbed, step), Steps::parity(step));
  }

  __device__ void prepare_weights(int step) {
    narrow<T>(weights_, logits_);
    if (is_masked_ || steps_.is_edge(step)) Warp::spoil(weights_, steps_.spoiled(step));
  }

  __device__ void start_values(int step) {
    const uint8_t* values = Steps::tile(a_.layout.value, step);
    ptx::pin(weights_), ptx::pin(warp_.sums);
    ptx::fence_wgmma();
#pragma unroll
    for (int i = 0; i < Shape.keys() / 16 * Steps::kSlabs; ++i) {
      const int k = i / Steps::kSlabs, slab = i % Steps::kSlabs;
      ptx::wgmma_transposed<T>(reinterpret_cast<float (&)[8][4]>(warp_.sums[0][8 * slab]),
                               weights_[0][k],
                               {values, slab * Steps::kSlabBytes + 16 * k * kSwizzledRowBytes});
    }
    ptx::commit_wgmma();
  }

  __device__ void finish_values(int step) {
    ptx::wait_for_wgmma<0>();
    ptx::pin(weights_), ptx::pin(warp_.sums);
    steps_.signal(Steps::values_drained, step);
  }

  const Steps& steps_;
  const Arguments& a_;
  Warp warp_;
  typename Warp::Logits logits_;
  typename Warp::Weights weights_;
  typename Warp::Factors factors_;
  typename Warp::Hidden hidden_ = {};
  bool is_masked_;
};

// Starts the first copies and brings the queries, before the block's one barrier.
template <DType T, Tiling Shape>
__device__ void set_up(const WgmmaArguments& p, const Work& work, int helper) {
  const Arguments& a = p.a;
  if (helper == 0) {
    const WgmmaSteps<Shape> steps{a, work};
    steps.init();
    if (steps.count() > 0) copy_step(p, steps, 0);
    *shared_at<Work>(a.layout.work) = work;
  } else if (helper < 0) {
    start_copying_queries<T, Shape, Shape.threads() - kWarpgroup>(a, work, [](int row, int byte) {
      return shared_at(byte / kSwizzledRowBytes * Warpgroup<T, Shape>::kQuerySlabBytes +
                       swizzled_offset(row, byte % kSwizzledRowBytes / kChunkBytes));
    });
    ptx::commit_copies();
    note_rows<Shape>(a, work);
    ptx::wait_for_copies<0>();
    ptx::fence_for_async_units();
  }
}

template <DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(), 1)
    wgmma_attention_kernel(const __grid_constant__ WgmmaArguments p) {
  constexpr Tiling Shape = kTilings[Index];
  if (ptx::level() != Level::sm90a) return;
  follow_earlier_kernels();
  const int helper = threadIdx.x - (Shape.threads() - kWarpgroup);
  const Work work(p.a, Shape.rows(), Shape.keys(), false);
  if (work.rows <= 0) return;
  set_up<T, Shape>(p, work, helper);
  ptx::sync_block();

  static_assert(sizeof(Work) <= kWorkBytes);  // from there it takes no registers
  const WgmmaSteps<Shape> steps{p.a, *shared_at<Work>(p.a.layout.work)};
  if (ptx::shuffle(helper, 0) < 0) {
    ptx::take_registers<232>();
    return Warpgroup<T, Shape>(steps).run();
  }
  ptx::give_up_registers<40>();
  if (helper == 0) {
    for (int step = 1; step < steps.count(); ++step) copy_step(p, steps, step);
  } else if (helper >= kWarpSize) {
    for (int step = 0; step < steps.count(); ++step) scrub_step<T>(steps, step, helper - kWarpSize);
  }
}

template <DType T>
void launch_wgmma_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling) {
  const auto map_of = [&](const Cache& cache) {
    return make_tensor_map({.data = cache.data,
                            .row_bytes = 2 * round_up(cache.dim, 8),
                            .rows = {a.keys, cache.row_stride},
                            .matrices = {a.kv_heads, cache.head_stride},
                            .stacks = {a.sequences, cache.page_stride},
                            .box_rows = kTilings[tiling].keys(),
                            .box_bytes = kSwizzledRowBytes,
                            .swizzled = true});
  };
  with_tiling<Engine::wgmma>(tiling, [&](auto index) {
    launch<wgmma_attention_kernel<T, decltype(index)::value>>(
        queue, grid, WgmmaArguments{map_of(a.key), map_of(a.value), a});
  });
}

}  // namespace tq::cuda::attention
