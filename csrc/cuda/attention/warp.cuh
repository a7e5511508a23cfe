// One warp's part of flash attention between the two products: from logits to their weights, and
// from the weighted sums to the output. Its registers are laid out as in products.cuh.
#pragma once

#include "cuda/attention/products.cuh"
#include "cuda/attention/tiles.cuh"

namespace tq::cuda::attention {

template <DType T, Tiling Shape>
class WarpAttention {
  static constexpr int kTiles = Shape.warp_tiles, kKeyTiles = Shape.warp_keys / 8;
  static constexpr int kDimTiles = Shape.dim / Shape.value_warps / 8;

 public:
  using Logits = float[kTiles][kKeyTiles][4];
  using Weights = uint32_t[kTiles][kKeyTiles / 2][4];
  using Factors = float[2 * kTiles];

  float sums[kTiles][kDimTiles][4] = {};

  __device__ static int first_row() { return warp() % Shape.row_warps * 16 * kTiles; }
  __device__ static int first_key() { return warp() % Shape.key_warps * Shape.warp_keys; }
  __device__ static int first_column() {
    return warp() / Shape.row_warps % Shape.value_warps * 8 * kDimTiles;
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
    if (a.softcap == 0) return;
    for_each(logits, [&](float& logit, int, int) {
      logit = a.softcap * (T == DType::f32 ? tanhf(logit) : ptx::fast_tanh(logit));
    });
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

  // The same for a mask of floats, straight from global memory.
  __device__ static void read_biases(Logits& logits, const Arguments& a, const Work& work,
                                     int step_key) {
    const int first = step_key + lane_key();
    const bool is_wide = a.mask.dtype == DType::f32;
    const uint8_t* entry;
    for_each(logits, [&](float& logit, int row, int key) {
      if (key == 0) entry = mask_entry(a, row, first);
      if (key % 32 == 0) ptx::sync_warp();  // or ptxas would start all loads, and spill
      uint32_t bits = 0;
      if (key < work.keys - first && is_wide) bits = *reinterpret_cast<const uint32_t*>(entry);
      if (key < work.keys - first && !is_wide) bits = *reinterpret_cast<const uint16_t*>(entry);
      const float bias = a.mask.dtype == DType::f16 ? to_float<DType::f16>(bits)
                                                    : __uint_as_float(bits << (is_wide ? 0 : 16));
      logit = bias == -kInfinity ? bias : logit + bias;
      entry += (key % 2 ? 7 : 1) * a.mask.key_stride;
    });
  }

  // A bit for each logit of a row that a boolean mask hides. It needs no logits yet.
  using Hidden = uint32_t[2 * kTiles];
  __device__ static void read_hidden(Hidden& hidden, const Arguments& a, const Work& work,
                                     int step_key) {
    const int first = step_key + lane_key();
#pragma unroll
    for (int row = 0; row < 2 * kTiles; ++row) {
      const uint8_t* entry = mask_entry(a, 8 * row, first);
      hidden[row] = 0;
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        const uint8_t is_seen = i / 2 * 8 + i % 2 < work.keys - first ? *entry : 1;
        hidden[row] |= uint32_t(!is_seen) << i;
        entry += (i % 2 ? 7 : 1) * a.mask.key_stride;
      }
    }
  }

  __device__ static void hide(Logits& logits, const Hidden& hidden) {
    for_each(logits, [&](float& logit, int row, int key) {
      if (hidden[row / 8] >> (key / 8 * 2 + key % 2) & 1) logit = -kInfinity;
    });
  }

  __device__ static void hide_by_position(Logits& logits, const Arguments& a, int step_key) {
    const Row* rows = shared_at<Row>(a.layout.rows) + lane_row();
    for_each(logits, [&](float& logit, int row, int key) {
      const int mine = step_key + lane_key();
      if (key < rows[row].first_key - mine || key >= rows[row].end_key - mine) logit = -kInfinity;
    });
  }

  // Turns logits into weights. The four lanes of a row share its maximum, and each keeps its own
  // part of the total. The sums must then be rescaled, before these weights add to them.
  __device__ void weigh(Logits& logits, Factors& factors) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2, half = i % 2;
      float maximum = -kInfinity;
#pragma unroll
      for (const auto& four : logits[tile])
        maximum = fmaxf(maximum, fmaxf(four[2 * half], four[2 * half + 1]));
      Softmax& softmax = softmax_[i];
      factors[i] = softmax.raise_to(lane_maximum<4>(maximum));
#pragma unroll
      for (auto& four : logits[tile]) {
        float &first = four[2 * half], &second = four[2 * half + 1];
        first = softmax.weight(first), second = softmax.weight(second);
        softmax.total += first + second;
      }
    }
  }

  __device__ void rescale(const Factors& factors) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
#pragma unroll
      for (auto& four : sums[i / 4]) four[i % 4] *= factors[i / 2];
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

  __device__ static void spoil(Logits& weights, const uint16_t* spoiled) {
    for_each(weights, [&](float& weight, int, int key) {
      if (spoiled[lane_key() + key] && weight != 0) weight = to_float<DType::bf16>(kSpoiled);
    });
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
      const int row = lane_row() + 8 * i, column = first_column() + lane() % 4 * 2;
      softmax_[i].total = lane_sum<4>(softmax_[i].total);
      if (row >= work.rows) continue;
      const RowOutput output(a, work, row, softmax_[i], column == 0);
      output.template store<T, kDimTiles, 8>(column, [&](int tile) {
        return float2{sums[i / 2][tile][i % 2 * 2], sums[i / 2][tile][i % 2 * 2 + 1]};
      });
    }
  }

 private:
  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ static unsigned warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane_row() { return first_row() + lane() / 4; }
  __device__ static int lane_key() { return first_key() + lane() % 4 * 2; }
  static_assert(Shape.key_warps == 1 || (Shape.rows() == 16 && Shape.value_warps == 1));

  __device__ static const uint8_t* mask_entry(const Arguments& a, int row, int key) {
    return a.mask.data + shared_at<Row>(a.layout.rows)[lane_row() + row].mask_offset +
           key * a.mask.key_stride;
  }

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
      box[(1 + i) * kWarpSize] = {sums[0][i][0], sums[0][i][1], sums[0][i][2], sums[0][i][3]};
  }

  __device__ void take_over(int other) {
    const float4* box = mailbox(other);
    const float2 upper = softmax_[0].absorb({box[0].x, box[0].y}),
                 lower = softmax_[1].absorb({box[0].z, box[0].w});
#pragma unroll
    for (int i = 0; i < kDimTiles; ++i) {
      const float4 theirs = box[(1 + i) * kWarpSize];
      float (&mine)[4] = sums[0][i];
      mine[0] = mine[0] * upper.x + theirs.x * upper.y,
      mine[1] = mine[1] * upper.x + theirs.y * upper.y;
      mine[2] = mine[2] * lower.x + theirs.z * lower.y,
      mine[3] = mine[3] * lower.x + theirs.w * lower.y;
    }
  }

  Softmax softmax_[2 * kTiles];
};

}  // namespace tq::cuda::attention
