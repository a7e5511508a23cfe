// One warp's part of flash attention on mma.sync: logits, their softmax, and the weighted values.
//
// In an MMA's result, lane 4g + t holds rows g and g + 8 at columns 2t and 2t + 1. That is also
// how it takes its first operand, so weights go from one product to the next in registers.
#pragma once

#include "cuda/attention/tiles.cuh"

namespace tq::cuda::attention {

template <DType T, Tiling Shape>
class WarpAttention {
  static constexpr int kTiles = Shape.warp_tiles, kKeyTiles = Shape.warp_keys / 8;
  static constexpr int kDimTiles = Shape.dim / 8, kRowBytes = Shape.row_bytes();

 public:
  using Logits = float[kTiles][kKeyTiles][4];
  using Weights = uint32_t[kTiles][kKeyTiles / 2][4];

  __device__ static void multiply_keys(Logits& logits, const uint8_t* tile) {
    const uint8_t* queries =
        shared_at((first_row() + lane() % 16) * kRowBytes + lane() / 16 * kChunkBytes);
    const uint8_t* keys = tile + (first_key() + lane() / 16 * 8 + lane() % 8) * kRowBytes +
                          lane() / 8 % 2 * kChunkBytes;
#pragma unroll
    for (int byte = 0; byte < 2 * Shape.dim; byte += 32) {
      uint32_t q[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        ptx::load_matrices(q[tile], queries + 16 * tile * kRowBytes + byte);
#pragma unroll
      for (int column = 0; column < kKeyTiles; column += 2) {
        uint32_t k[4];
        ptx::load_matrices(k, keys + 8 * column * kRowBytes + byte);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma<T>(logits[tile][column], q[tile], k[0], k[1]);
          ptx::mma<T>(logits[tile][column + 1], q[tile], k[2], k[3]);
        }
      }
    }
  }

  // A decoded key beyond FP16's range is infinite, and only that makes such a product infinite. It
  // becomes NaN, which neither a softcap nor a weight of zero can pass off as a result.
  __device__ static void expose_overflow(Logits& logits) {
    for_each(logits, [](float& logit, int, int) { logit = fmaf(logit, 0, logit); });
  }

  __device__ static void add_offsets(Logits& logits, const Arguments& a) {
    const float* offsets = shared_at<float>(a.layout.offsets) + lane_row();
    for_each(logits, [&](float& logit, int row, int) { logit += offsets[row]; });
  }

  __device__ static void scale_and_cap(Logits& logits, const Arguments& a) {
    for_each(logits, [&](float& logit, int, int) { logit *= a.logit_scale; });
    if (a.softcap != 0)
      for_each(logits, [&](float& logit, int, int) { logit = a.softcap * ptx::fast_tanh(logit); });
  }

  // A hidden logit is replaced, not added to, since it may be NaN.
  __device__ static void add_mask(Logits& logits, const Arguments& a, const Work& work) {
    const int stride = is_same_for_all_rows(a.mask) ? 0 : Shape.bias_stride();
    for_each(logits, [&](float& logit, int row, int key) {
      const float bias = shared_at<float>(
          a.layout.bias)[min(lane_row() + row, work.rows - 1) * stride + lane_key() + key];
      logit = bias == -kInfinity ? bias : logit + bias;
    });
  }

  __device__ static void hide_by_position(Logits& logits, const Arguments& a, int step_key) {
    const Row* rows = shared_at<Row>(a.layout.rows) + lane_row();
    for_each(logits, [&](float& logit, int row, int key) {
      const int mine = step_key + lane_key();
      if (key < rows[row].first_key - mine || key >= rows[row].end_key - mine) logit = -kInfinity;
    });
  }

  // The four lanes of a row share its maximum, and each keeps its own part of the total.
  __device__ void weigh(Logits& logits, Weights& weights) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2, half = i % 2;
      float maximum = -kInfinity;
#pragma unroll
      for (const auto& four : logits[tile])
        maximum = fmaxf(maximum, fmaxf(four[2 * half], four[2 * half + 1]));
      Softmax& softmax = softmax_[i];
      const float factor = softmax.raise_to(lane_maximum<4>(maximum));
#pragma unroll
      for (auto& four : sums_[tile]) four[2 * half] *= factor, four[2 * half + 1] *= factor;
#pragma unroll
      for (int column = 0; column < kKeyTiles; ++column) {
        const float first = softmax.weight(logits[tile][column][2 * half]),
                    second = softmax.weight(logits[tile][column][2 * half + 1]);
        softmax.total += first + second;
        weights[tile][column / 2][column % 2 * 2 + half] = ptx::round_pair<T>(first, second);
      }
    }
  }

  // See scrub_values.
  __device__ static void spoil(Weights& weights, const uint16_t* spoiled) {
#pragma unroll
    for (int column = 0; column < kKeyTiles; ++column) {
      const uint32_t marks = *reinterpret_cast<const uint32_t*>(spoiled + lane_key() + 8 * column);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        uint32_t& pair = weights[i / 2][column / 2][column % 2 * 2 + i % 2];
        // The sum carries into a half's sign unless the weight is zero, and the permute spreads
        // that.
        pair |= marks & ptx::permute((pair & 0x7fff7fff) + 0x7fff7fff, 0xbb99);
      }
    }
  }

  __device__ void add_values(const Weights& weights, const uint8_t* tile) {
    const uint8_t* values =
        tile + (first_key() + lane() % 16) * kRowBytes + lane() / 16 * kChunkBytes;
#pragma unroll
    for (int step = 0; step < kKeyTiles / 2; ++step) {
#pragma unroll
      for (int column = 0; column < kDimTiles; column += 2) {
        uint32_t v[4];
        ptx::load_transposed_matrices(v, values + 16 * step * kRowBytes + column * kChunkBytes);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma<T>(sums_[tile][column], weights[tile][step], v[0], v[1]);
          ptx::mma<T>(sums_[tile][column + 1], weights[tile][step], v[2], v[3]);
        }
      }
    }
  }

  __device__ void write(const Arguments& a, const Work& work) {
    if constexpr (Shape.key_warps > 1) {
      ptx::sync_block();  // the tiles are no longer read
      if (warp() > 0) hand_over();
      ptx::sync_block();
      if (warp() > 0) return;
#pragma unroll 1
      for (int other = 1; other < Shape.key_warps; ++other) take_over(other);
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int row = lane_row() + 8 * i, column = lane() % 4 * 2;
      softmax_[i].total = lane_sum<4>(softmax_[i].total);
      if (row >= work.rows) continue;
      const RowOutput output(a, work, row, softmax_[i], column == 0);
      output.template store<T, kDimTiles, 8>(column, [&](int tile) {
        return float2{sums_[i / 2][tile][i % 2 * 2], sums_[i / 2][tile][i % 2 * 2 + 1]};
      });
    }
  }

 private:
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ static unsigned warp() { return threadIdx.x / kWarpSize; }
  __device__ static int first_row() { return Shape.row_warps > 1 ? warp() * 16 * kTiles : 0; }
  __device__ static int first_key() { return Shape.key_warps > 1 ? warp() * Shape.warp_keys : 0; }
  __device__ static int lane_row() { return first_row() + lane() / 4; }
  __device__ static int lane_key() { return first_key() + lane() % 4 * 2; }
  static_assert(Shape.key_warps == 1 || Shape.rows() == 16);

  // f(logit, row, key), which count from this lane's first.
  template <class F>
  __device__ static void for_each(Logits& logits, F f) {
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i)
        f(logits[row / 2][i / 2][row % 2 * 2 + i % 2], 8 * row, i / 2 * 8 + i % 2);
    }
  }

  // (kDimTiles + 1, lanes)
  __device__ static float4* mailbox(int warp) {
    return shared_at<float4>(0) + (warp - 1) * (kDimTiles + 1) * kWarpSize + lane();
  }

  __device__ void hand_over() const {
    float4* box = mailbox(warp());
    box[0] = {softmax_[0].maximum, softmax_[0].total, softmax_[1].maximum, softmax_[1].total};
#pragma unroll
    for (int i = 0; i < kDimTiles; ++i)
      box[(1 + i) * kWarpSize] = {sums_[0][i][0], sums_[0][i][1], sums_[0][i][2], sums_[0][i][3]};
  }

  __device__ void take_over(int other) {
    const float4* box = mailbox(other);
    const float2 upper = softmax_[0].absorb({box[0].x, box[0].y}),
                 lower = softmax_[1].absorb({box[0].z, box[0].w});
#pragma unroll
    for (int i = 0; i < kDimTiles; ++i) {
      const float4 theirs = box[(1 + i) * kWarpSize];
      float (&mine)[4] = sums_[0][i];
      mine[0] = mine[0] * upper.x + theirs.x * upper.y,
      mine[1] = mine[1] * upper.x + theirs.y * upper.y;
      mine[2] = mine[2] * lower.x + theirs.z * lower.y,
      mine[3] = mine[3] * lower.x + theirs.w * lower.y;
    }
  }

  float sums_[kTiles][kDimTiles][4] = {};
  Softmax softmax_[2 * kTiles];
};

}  // namespace tq::cuda::attention
