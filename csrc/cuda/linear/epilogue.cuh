// From the accumulators of both tensor-core kernels to y.
//
// Sums go through shared memory, which turns fragments into runs of y and lets a thread add up
// those of all warps that split K, and of all blocks in the cluster, always in the same order.
#pragma once

#include "cuda/linear/matmul.cuh"

namespace tq::cuda {

template <Tiling Shape>
using Accumulators = float[Shape.warp_tiles][Shape.tokens / kTileTokens][4];

// Scale and bias of one row of the weight.
template <DType T>
struct RowFinish {
  float scale;
  float bias;

  __device__ void load(const Matmul& m, int row) {
    scale = m.scales ? m.scales[row] : 1;
    bias = m.bias ? to_float<T>(static_cast<const Element<T>*>(m.bias)[row]) : 0;
  }
  __device__ float operator()(float sum) const { return fmaf(sum, scale, bias); }
};

template <DType T, Tiling Shape>
class Epilogue {
  static constexpr int kRun = 4;  // rows that a thread finishes
  static constexpr int kRuns = Shape.rows() / kRun;
  static constexpr int kTeams = Shape.threads() / kRuns;  // each takes one token at a time
  static constexpr int kStride = Shape.sums_stride();
  // Tokens in flight in a thread, to cover the latency of another block's memory.
  static constexpr int kBatch = std::min(8, ceil_div(Shape.tokens, kTeams));

 public:
  __device__ Epilogue(const Matmul& m, const Work& work)
      : m_(m), work_(work), row_(work.first_row_tile * kTileRows + threadIdx.x % kRuns * kRun) {}

  // If called before the main loop, that hides the wait for scales and bias, but loses registers.
  __device__ void load_finish() {
#pragma unroll
    for (int i = 0; i < kRun; ++i) finish_[i].load(m_, min(row_ + i, m_.rows - 1));
  }

  // The thread's own copies and MMAs must be complete.
  __device__ void write(const Accumulators<Shape>& accumulators) const {
    ptx::sync_block();  // the stages are no longer read
    share(accumulators);
    const bool clustered = m_.clustered;
    if (clustered) ptx::sync_cluster();
    if (!clustered) ptx::sync_block();
    collect(clustered ? m_.splits : 1, clustered ? work_.split : 0);
    if (clustered) ptx::sync_cluster();  // a block's memory goes when it ends
  }

 private:
  // (column_warps, tokens, kStride)
  __device__ static float* sums() { return reinterpret_cast<float*>(ptx::shared_memory()); }

  __device__ void share(const Accumulators<Shape>& accumulators) const {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    float* mine = sums() + (warp / Shape.row_warps * Shape.tokens + lane % 4 * 2) * kStride +
                  warp % Shape.row_warps * Shape.warp_tiles * kTileRows + lane / 4 * 2;
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
#pragma unroll
      for (int group = 0; group < Shape.tokens / kTileTokens; ++group) {
        const float (&d)[4] = accumulators[tile][group];
        float* corner = mine + group * kTileTokens * kStride + tile * kTileRows;
        *reinterpret_cast<float2*>(corner) = {d[0], d[2]};
        *reinterpret_cast<float2*>(corner + kStride) = {d[1], d[3]};
      }
    }
  }

  // Adds up and stores this block's share of the tokens that `blocks` blocks have summed.
  __device__ void collect(int blocks, int rank) const {
    const int team = threadIdx.x / kRuns, step = blocks * kTeams;
    if (team >= kTeams || row_ >= m_.rows) return;
    const float* column = sums() + threadIdx.x % kRuns * kRun;
    for (int first = team * blocks + rank; first < work_.tokens; first += kBatch * step) {
      float4 totals[kBatch] = {};
#pragma unroll(kBatch < 4 ? 2 : 1)
      for (int block = 0; block < blocks; ++block) {
        const float* source = blocks > 1 ? ptx::in_block(column, block) : column;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i * step < work_.tokens)
            add(totals[i], source + (first + i * step) * kStride);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step < work_.tokens) store(totals[i], work_.first_token + first + i * step);
      }
    }
  }

  __device__ static void add(float4& total, const float* run) {
#pragma unroll
    for (int warp = 0; warp < Shape.column_warps; ++warp) {
      const float4 part = *reinterpret_cast<const float4*>(run + warp * Shape.tokens * kStride);
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
  }

  __device__ void store(float4 total, int token) const {
    const float c = m_.decoder.correction;
    total = {total.x * c, total.y * c, total.z * c, total.w * c};
    if (m_.partials) {
      *reinterpret_cast<float4*>(m_.partial(work_.split, token, row_)) = total;
      return;
    }
    const uint2 run = {ptx::round_pair<T>(finish_[0](total.x), finish_[1](total.y)),
                       ptx::round_pair<T>(finish_[2](total.z), finish_[3](total.w))};
    uint16_t* y = static_cast<uint16_t*>(m_.y) + int64_t{token} * m_.y_stride + row_;
    if (m_.y_takes_fours) {
      *reinterpret_cast<uint2*>(y) = run;
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (row_ + i < m_.rows) y[i] = (i < 2 ? run.x : run.y) >> 16 * (i % 2);
    }
  }

  const Matmul& m_;
  const Work& work_;
  int row_;
  RowFinish<T> finish_[kRun];
};

}  // namespace tq::cuda
