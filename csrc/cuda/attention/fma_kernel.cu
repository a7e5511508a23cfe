// Flash attention in FP32 on the FMA units: for a query whose type the card's tensor cores lack,
// and where no other kernel fits its shared memory.
//
// A block takes 16 rows, four in each warp, and 32 keys a step, 128 columns at a time. For the
// logits a lane has one key; for the output it has four columns of every 128.
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/merge.cuh"
#include "cuda/attention/tiles.cuh"

namespace tq::cuda::attention {
namespace {

constexpr int kRows = kTilings[kFmaTiling].rows(), kKeys = kTilings[kFmaTiling].keys();
constexpr int kThreads = kTilings[kFmaTiling].threads();
constexpr int kWarpRows = kRows * kWarpSize / kThreads;
constexpr int kStride = kFmaColumns + 4;
constexpr int kSlabs = ceil_div(kMaxHeadDim, kFmaColumns);
static_assert(kWarpRows == 4 && kKeys == kWarpSize &&
              kFmaColumns / kKvBlock * kWarpSize == kThreads);

__device__ int lane() { return threadIdx.x % kWarpSize; }
__device__ int warp() { return threadIdx.x / kWarpSize; }

__device__ void load_queries(const Arguments& a, const Work& work) {
  const int padded = round_up(a.key.dim, kKvBlock);
  for (int row = kWarpRows * warp(); row < kWarpRows * (warp() + 1); ++row) {
    const uint8_t* source = a.query + work.offset(a, a.query_strides, row);
    for (int i = lane(); i < padded; i += kWarpSize)
      shared_at<float>(0)[row * padded + i] = i < a.key.dim ? load_float(source, a.dtype, i) : 0;
  }
}

// Each lane decodes its own key's row, and each warp one run of the slab.
__device__ void load_slab(const Arguments& a, const RowFormat& format, const uint8_t* row,
                          int slab) {
  float4* target =
      shared_at<float4>(a.layout.key.tile + 4 * (lane() * kStride + warp() * kKvBlock));
  ptx::sync_block();  // the slab before is no longer read
  decode_run(format, row, slab * kFmaColumns / kKvBlock + warp(),
             [&](int eight, const float (&n)[8]) {
               target[2 * eight] = {n[0], n[1], n[2], n[3]};
               target[2 * eight + 1] = {n[4], n[5], n[6], n[7]};
             });
  ptx::sync_block();
}

__device__ void multiply_keys(float (&logits)[kWarpRows], const Arguments& a,
                              const uint8_t* key_row) {
  const int fours = round_up(a.key.dim, kKvBlock) / 4;
  const float4* key = shared_at<float4>(a.layout.key.tile + 4 * lane() * kStride);
  for (int first = 0; first < fours; first += kFmaColumns / 4) {
    load_slab(a, a.key_format, key_row, first / (kFmaColumns / 4));
    const float4* queries = shared_at<float4>(0) + warp() * kWarpRows * fours + first;
#pragma unroll 4
    for (int i = 0; i < min(kFmaColumns / 4, fours - first); ++i) {
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        const float4 q = queries[row * fours + i], k = key[i];
        logits[row] += q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
      }
    }
  }
}

// A weight of zero is skipped, since a hidden value may be NaN.
__device__ void add_values(float4 (&sums)[kWarpRows], const Arguments& a, const float4* weights) {
#pragma unroll 4
  for (int key = 0; key < kKeys; ++key) {
    const float4 v = shared_at<float4>(a.layout.value.tile + 4 * key * kStride)[lane()],
                 four = weights[key];
    const float w[kWarpRows] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float4& s = sums[row];
      if (w[row] != 0)
        s = {fmaf(w[row], v.x, s.x), fmaf(w[row], v.y, s.y), fmaf(w[row], v.z, s.z),
             fmaf(w[row], v.w, s.w)};
    }
  }
}

// Slabs is 1 for the usual values, whose kernel then needs far fewer registers.
template <int Slabs>
__global__ void __launch_bounds__(kThreads, Slabs == 1 ? 3 : 2)
    fma_attention_kernel(const __grid_constant__ Arguments a) {
  follow_earlier_kernels();
  const Work work(a, kRows, kKeys);
  if (work.rows <= 0) return;
  Merger(a, work).prepare();
  load_queries(a, work);
  float4* weights = shared_at<float4>(a.layout.bias) + warp() * kKeys;
  Row rows[kWarpRows];
  float offsets[kWarpRows];
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    rows[row] = work.seen_by(a, warp() * kWarpRows + row);
    offsets[row] = work.logit_offset(a, warp() * kWarpRows + row);
  }

  Softmax softmax[kWarpRows];
  float4 sums[Slabs][kWarpRows] = {};
  for (int key = work.first_key + lane(); key - lane() < work.end_key; key += kKeys) {
    const uint8_t *key_row, *value_row;
    work.locate(a, key, key_row, value_row);
    float logits[kWarpRows] = {};
    multiply_keys(logits, a, key_row);
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float logit = (logits[row] + offsets[row]) * a.logit_scale, bias = -kInfinity;
      if (a.softcap != 0) logit = a.softcap * tanhf(logit);
      if (key >= rows[row].first_key && key < rows[row].end_key)
        bias = a.mask.data ? mask_bias(a.mask, rows[row].mask_offset, key) : 0;
      logit = bias == -kInfinity ? bias : logit + bias;
      const float factor = softmax[row].raise_to(lane_maximum<kWarpSize>(logit));
      softmax[row].total += logits[row] = softmax[row].weight(logit);
#pragma unroll
      for (auto& slab : sums)
        slab[row] = {slab[row].x * factor, slab[row].y * factor, slab[row].z * factor,
                     slab[row].w * factor};
    }
    weights[lane()] = {logits[0], logits[1], logits[2], logits[3]};
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      if (slab * kFmaColumns >= a.value.dim) break;
      load_slab(a, a.value_format, value_row, slab);
      add_values(sums[slab], a, weights);
    }
  }
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    softmax[row].total = lane_sum<kWarpSize>(softmax[row].total);
    if (warp() * kWarpRows + row >= work.rows) continue;
    const RowOutput output(a, work, warp() * kWarpRows + row, softmax[row], lane() == 0);
#pragma unroll
    for (int slab = 0; slab < Slabs; ++slab) {
      const float4 s = sums[slab][row];
      output.store(slab * kFmaColumns + 4 * lane(), {s.x, s.y});
      output.store(slab * kFmaColumns + 4 * lane() + 2, {s.z, s.w});
    }
  }
  Merger(a, work).merge();
}

}  // namespace

void launch_fma_attention(const Queue& queue, const Grid& grid, const Arguments& a) {
  if (a.value.dim <= kFmaColumns) return launch<fma_attention_kernel<1>>(queue, grid, a);
  launch<fma_attention_kernel<kSlabs>>(queue, grid, a);
}

}  // namespace tq::cuda::attention
