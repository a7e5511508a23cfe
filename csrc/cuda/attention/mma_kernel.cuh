// Flash attention on the tensor cores, for prefill and for decoding, over any KV formats.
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

template <DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(),
                                  kTilings[Index].resident_at(ptx::level()))
    attention_kernel(const __grid_constant__ Arguments a) {
  constexpr Tiling Shape = kTilings[Index];
  if (T == DType::bf16 && ptx::level() < Level::sm80) return;
  using Warp = WarpAttention<T, Shape>;
  follow_earlier_kernels();
  const Work work(a, Shape.rows(), Shape.keys());
  if (work.rows <= 0) return;
  const TilePlace &key = a.layout.key, &value = a.layout.value;
  Row* rows = shared_at<Row>(a.layout.rows);

  Warp warp;
  StepTables<T, Shape> step{a, 0};
  if (work.first_key < work.end_key) {
    start_copying_queries<Shape>(a, work);
    if (const int row = threadIdx.x; row < Shape.rows()) {
      rows[row] = work.seen_by(a, row);
      if (a.logit_offsets) shared_at<float>(a.layout.offsets)[row] = work.logit_offset(a, row);
    }
    step.fill(work, work.first_key);
    ptx::sync_block();
    step.keys().start_copies(work.end_key - work.first_key);
    if (value.is_staged()) step.values().start_copies(work.end_key - work.first_key);
  }
  if constexpr (merges_itself(Index)) Merger(a, work).prepare();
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

    typename Warp::Weights weights;
    typename Warp::Logits logits = {};
    const bool is_edge =
        first < rows[Shape.rows() - 1].first_key || first + Shape.keys() > rows[0].end_key;
    Warp::multiply_keys(logits, shared_at(key.tile));
    if (T == DType::f16 && key.is_staged()) Warp::expose_overflow(logits);
    if (a.logit_offsets) Warp::add_offsets(logits, a);
    Warp::scale_and_cap(logits, a);
    if (a.mask.data) Warp::add_mask(logits, a, work);
    if (is_edge) Warp::hide_by_position(logits, a, first);
    warp.weigh(logits, weights);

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
      Warp::spoil(weights, step.spoiled());
    }
    warp.add_values(weights, shared_at(value.tile));
  }
  warp.write(a, work);
  if constexpr (merges_itself(Index)) Merger(a, work).merge();
}

template <DType T>
void launch_attention(const Queue& queue, const Grid& grid, const Arguments& a, int tiling) {
  with_index<kTilingCount>(tiling, [&](auto index) {
    launch<attention_kernel<T, decltype(index)::value>>(queue, grid, a);
  });
}

}  // namespace tq::cuda::attention
