// Flash attention on mma.sync, for any number of queries of any type, over any KV formats.
//
// Keys and values take turns: one is copied while the other is multiplied. If they are staged, the
// stage is free once it is decoded, so the copy of the next step's has the whole step to arrive.
#pragma once

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/merge.cuh"
#include "cuda/attention/warp.cuh"

namespace tq::cuda::attention {

// What the threads of a block tell each other about a step's keys, a step ahead.
template <DType T, Tiling Shape>
struct StepTables {
  const Arguments& a;
  int parity;

  __device__ StepTables next() const { return {a, 1 - parity}; }
  __device__ const uint8_t** addresses() const {
    return shared_at<const uint8_t*>(a.layout.addresses) + parity * 2 * Shape.keys();
  }
  __device__ uint16_t* spoiled() const {
    return shared_at<uint16_t>(a.layout.spoiled) + parity * Shape.keys();
  }
  __device__ KvTile<T, Shape> keys() const { return {a.key_format, a.layout.key, addresses()}; }
  __device__ KvTile<T, Shape> values() const {
    return {a.value_format, a.layout.value, addresses() + Shape.keys()};
  }

  __device__ void fill(const Work& work, int first_key) const {
    const int key = threadIdx.x;
    if (key >= Shape.keys()) return;
    work.locate(a, first_key + key, addresses()[key], addresses()[Shape.keys() + key]);
    spoiled()[key] = 0;
  }
};

// Waits for one of keys and values. If the other is staged, its copy was started later.
__device__ inline void wait_for_tile(const TilePlace& other) {
  if (other.is_staged()) {
    ptx::wait_for_copies<1>();
  } else {
    ptx::wait_for_copies<0>();
  }
}

// The weights as the second product takes them.
template <DType T, Tiling Shape>
struct Narrowed {
  using Warp = WarpAttention<T, Shape>;
  std::conditional_t<T == DType::f32, typename Warp::Logits, typename Warp::Weights> at;

  __device__ static Narrowed of(const typename Warp::Logits& weights) {
    Narrowed result;
    if constexpr (T == DType::f32) {
#pragma unroll
      for (int i = 0; i < Shape.warp_keys / 2; ++i)
        result.at[0][i / 4][i % 4] = weights[0][i / 4][i % 4];
    } else {
      narrow<T>(result.at, weights);
    }
    return result;
  }
};

template <DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(),
                                  kTilings[Index].resident_at(ptx::level()))
    attention_kernel(const __grid_constant__ Arguments a) {
  constexpr Tiling Shape = kTilings[Index];
  if (T != DType::f16 && ptx::level() < Level::sm80) return;
  constexpr int kRowBytes = Shape.row_bytes();
  using Warp = WarpAttention<T, Shape>;
  follow_earlier_kernels();
  const Work work(a, Shape.rows(), Shape.keys());
  if (work.rows <= 0) return;
  const TilePlace &key = a.layout.key, &value = a.layout.value;
  const Row* rows = shared_at<Row>(a.layout.rows);

  Warp warp;
  StepTables<T, Shape> step{a, 0};
  if (work.first_key < work.end_key) {
    start_copying_queries<T, Shape, Shape.threads()>(
        a, work, [](int row, int byte) { return shared_at(row * kRowBytes + byte); });
    note_rows<Shape>(a, work);
    step.fill(work, work.first_key);
    ptx::sync_block();
    step.keys().start_copies(work.end_key - work.first_key);
    if (value.is_staged()) step.values().start_copies(work.end_key - work.first_key);
  }
  if constexpr (Shape.merges_itself()) Merger(a, work).prepare();
  for (int first = work.first_key; first < work.end_key; first += Shape.keys(), step.parity ^= 1) {
    const int left = work.end_key - first, later = left - Shape.keys();
    wait_for_tile(value);
    ptx::sync_block();  // the keys are here, and the step before is over
    if (!value.is_staged()) step.values().start_copies(left);
    step.next().fill(work, first + Shape.keys());
    if (a.mask.data) load_bias<Shape>(a, work, first);
    if (key.is_staged()) step.keys().decode(left);
    if (key.is_staged() || a.mask.data) ptx::sync_block();
    if (key.is_staged()) step.next().keys().start_copies(later);

    typename Warp::Logits logits = {};
    const bool is_edge =
        first < rows[Shape.rows() - 1].first_key || first + Shape.keys() > rows[0].end_key;
    multiply_rows<T, kRowBytes>(logits, shared_at(Warp::first_row() * kRowBytes),
                                shared_at(key.tile + Warp::first_key() * kRowBytes));
    if (T == DType::f16 && key.is_staged()) Warp::expose_overflow(logits);
    if (a.logit_offsets) Warp::add_offsets(logits, a);
    Warp::scale_and_cap(logits, a);
    if (a.mask.data) Warp::add_mask(logits, a, work);
    if (is_edge) Warp::hide_by_position(logits, a, first);
    typename Warp::Factors factors;
    warp.weigh(logits, factors);
    warp.rescale(factors);
    auto weights = Narrowed<T, Shape>::of(logits);

    wait_for_tile(key);
    ptx::sync_block();  // the values are here, and the keys are no longer read
    if (!key.is_staged()) step.next().keys().start_copies(later);
    if (value.is_staged()) {
      step.values().decode(left);
      ptx::sync_block();
      step.next().values().start_copies(later);
    }
    if (is_edge || a.mask.data) {
      scrub_values<T, Shape>(shared_at(value.tile), step.spoiled());
      ptx::sync_block();
      Warp::spoil(weights.at, step.spoiled());
    }
    add_weighted_rows<T, kRowBytes>(warp.sums, weights.at,
                                    shared_at(value.tile + Warp::first_key() * kRowBytes +
                                              Warp::first_column() * sizeof(Element<T>)));
  }
  warp.write(a, work);
  if constexpr (Shape.merges_itself()) Merger(a, work).merge();
}

template <DType T>
void launch_mma_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling) {
  with_tiling<T == DType::f32 ? Engine::tf32 : Engine::mma>(tiling, [&](auto index) {
    launch<attention_kernel<T, decltype(index)::value>>(queue, grid, a);
  });
}

}  // namespace tq::cuda::attention
