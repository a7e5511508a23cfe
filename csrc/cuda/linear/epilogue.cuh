// From the accumulators of both tiled kernels to y.
//
// Sums go through shared memory, which turns fragments into runs of y, brings gate and up together,
// and lets a thread add up those of all warps that split K, and of all blocks in the cluster,
// always in the same order.
#pragma once

#include "cuda/linear/matmul.cuh"

namespace tq::cuda {

// T is the type of the MMA. A thread finishes the same four rows of one position after another.
template <DType T, Tiling Shape, bool HasScales>
class Epilogue {
  static constexpr bool kIsBackward = Shape.use == Use::backward;
  static constexpr int kRun = 4, kRuns = Shape.rows() / kRun, kStride = Shape.sums_stride();
  static constexpr int kPositions = Shape.tokens / Shape.terms();
  // Positions in flight in a thread, to cover the latency of global and other blocks' memory.
  static constexpr int kBatch = std::min(4, ceil_div(kPositions* kRuns, Shape.threads()));
  // A short kernel hides the wait for its scales behind the main loop. That costs registers.
  static constexpr bool kLoadsEarly = HasScales && Shape.tokens <= 32 && Shape.resident <= 2;

 public:
  __device__ Epilogue(const Matmul& m, const Work<Shape>& work) : m_(m), work_(work) {
    if (kLoadsEarly) load_terms();
  }

  // The thread's own copies and MMAs must be complete.
  __device__ void write(const Accumulators<Shape>& accumulators) {
    ptx::sync_block();  // the stages are no longer read
    share(accumulators);
    if (!kLoadsEarly) load_terms();
    const bool clustered = m_.clustered;
    if (clustered) ptx::sync_cluster();
    if (!clustered) ptx::sync_block();
    if (row() < m_.rows && is_gated()) collect<true, 1>();
    if (row() < m_.rows && !is_gated()) collect<false, kBatch>();
    if (clustered) ptx::sync_cluster();  // a block's memory goes when it ends
  }

 private:
  struct Four {
    float at[kRun];
  };

  // (column_warps, tokens, kStride), where a gated block has the rows of gate and then those of up.
  __device__ static float* sums() { return reinterpret_cast<float*>(ptx::shared_memory()); }
  __device__ bool is_gated() const { return !kIsBackward && m_.results.is_gated; }
  __device__ int block_row() const { return threadIdx.x % (kRuns >> is_gated()) * kRun; }
  __device__ int row() const { return work_.first_row_tile * kTileRows + block_row(); }

  __device__ void load_terms() {
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      if (i >= kRun && !is_gated()) break;
      terms_[i / kRun][i % kRun] = m_.parts[i / kRun].scale_and_bias(
          work_.matrix, min(row() + i % kRun, m_.rows - 1), m_.results.dtype);
    }
  }

  __device__ static void share(const Accumulators<Shape>& accumulators) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    float* mine = sums() + (warp / Shape.row_warps * Shape.tokens + lane % 4 * 2) * kStride +
                  warp % Shape.row_warps * Shape.warp_tiles * kTileRows +
                  lane / 4 * (kIsBackward ? 1 : 2);
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Shape.tokens / 4; ++i) {
        const float (&d)[4] = accumulators[tile][i / 2];
        float* first = mine + (i / 2 * kTileTokens + i % 2) * kStride + tile * kTileRows;
        if constexpr (kIsBackward) first[0] = d[i % 2], first[8] = d[2 + i % 2];
        if constexpr (!kIsBackward) *reinterpret_cast<float2*>(first) = {d[i % 2], d[2 + i % 2]};
      }
    }
  }

  // This block's share of the positions that its cluster has summed. A batch's loads come first.
  template <bool IsGated, int Batch>
  __device__ void collect() const {
    constexpr int kTeamThreads = kRuns >> IsGated;
    const int blocks = m_.clustered ? m_.splits : 1, step = Shape.threads() / kTeamThreads * blocks;
#pragma unroll 1
    for (int first = threadIdx.x / kTeamThreads * blocks + (m_.clustered ? work_.split : 0);
         first < work_.positions; first += Batch * step) {
      const auto position = [&](int i) { return min(first + i * step, work_.positions - 1); };
      Target targets[Batch];
      Four totals[Batch][1 + IsGated] = {};
#pragma unroll
      for (int i = 0; i < Batch; ++i) targets[i] = target(work_.first_position + position(i));
#pragma unroll 1
      for (int block = 0; block < blocks; ++block) {
        const float* source = (blocks > 1 ? ptx::in_block(sums(), block) : sums()) + block_row();
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
          const float* run = source + position(i) * Shape.terms() * kStride;
          add(totals[i][0], run);
          if constexpr (IsGated) add(totals[i][1], run + Shape.rows() / 2);
        }
      }
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (first + i * step >= work_.positions) break;
        if (!IsGated && m_.partials) {
          store_floats(m_.partial(work_.split, work_.first_position + position(i), row()),
                       totals[i][0]);
        } else {
          store(finish(totals[i], targets[i]), targets[i].index);
        }
      }
    }
  }

  __device__ static void add(Four& total, const float* run) {
#pragma unroll 4
    for (int i = 0; i < Shape.column_warps * Shape.terms(); ++i) {
      const int token = i / Shape.terms() * Shape.tokens + i % Shape.terms();
      const float4 part = *reinterpret_cast<const float4*>(run + token * kStride);
      total.at[0] += part.x, total.at[1] += part.y, total.at[2] += part.z, total.at[3] += part.w;
    }
  }

  // What global memory has for one position.
  struct Target {
    int64_t index;  // in y
    float factor;
    uint2 residual;
  };

  // A residual here is of type T, and y takes fours.
  __device__ Target target(int position) const {
    const Results& r = m_.results;
    const int64_t index =
        int64_t{r.by_position ? position : m_.routes.slot(position)} * r.y_stride + row();
    const uint16_t* residual = static_cast<const uint16_t*>(r.residual.data);
    return {index, T == DType::f16 && m_.factors ? m_.factors[position] : 1,
            Shape.use == Use::forward && residual
                ? *reinterpret_cast<const uint2*>(residual + index)
                : uint2{}};
  }

  template <int Parts>
  __device__ Four finish(const Four (&totals)[Parts], const Target& target) const {
    Four values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto result = [&](int part) {
        return fmaf(totals[part].at[i] * terms_[part][i].x, target.factor, terms_[part][i].y);
      };
      const uint32_t earlier = i < 2 ? target.residual.x : target.residual.y;
      float value = result(0);
      if constexpr (Parts == 2) value = gated(m_.results.gating, value, result(1));
      values.at[i] = fmaf(m_.results.residual.scale, value, to_float<T>(earlier >> 16 * (i % 2)));
    }
    return values;
  }

  __device__ static void store_floats(float* run, const Four& v) {
    *reinterpret_cast<float4*>(run) = {v.at[0], v.at[1], v.at[2], v.at[3]};
  }

  // y is of type T, or FP32.
  __device__ void store(const Four& v, int64_t index) const {
    float* floats = static_cast<float*>(m_.results.y) + index;
    uint16_t* halves = static_cast<uint16_t*>(m_.results.y) + index;
    const bool is_wide = T == DType::f16 && m_.results.y_dtype == DType::f32;
    const uint2 run = {ptx::round_pair<T>(v.at[0], v.at[1]), ptx::round_pair<T>(v.at[2], v.at[3])};
    if (m_.y_takes_fours) {
      if (is_wide) store_floats(floats, v);
      if (!is_wide) *reinterpret_cast<uint2*>(halves) = run;
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (row() + i < m_.rows && is_wide) floats[i] = v.at[i];
      if (row() + i < m_.rows && !is_wide) halves[i] = (i < 2 ? run.x : run.y) >> 16 * (i % 2);
    }
  }

  const Matmul& m_;
  const Work<Shape>& work_;
  float2 terms_[2][kRun];  // each part's scales and biases
};

}  // namespace tq::cuda
