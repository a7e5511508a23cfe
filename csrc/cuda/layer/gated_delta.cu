// The gated delta rule and the norm after it, with a block for each head of each sequence.
//
// The head's state stays in registers from the first token to the last. Four neighbouring lanes
// share a column, and the columns do not meet, so a token takes four shuffles and no barrier.
// Tokens come in runs, of which each warp prepares one token before, and finishes it after.
#include "cuda/launch.cuh"
#include "cuda/layer/ops.h"
#include "cuda/layer/sigmoid.cuh"
#include "cuda/layer/vector.cuh"

namespace tq::cuda::layer {
namespace {

constexpr int kSide = kMaxStateSide, kColumnLanes = 4, kThreads = kSide * kColumnLanes;
constexpr int kRunTokens = kThreads / kWarpSize, kLaneFeatures = kSide / kWarpSize;
constexpr int kQuads = kSide / kColumnLanes / 4;  // of a thread's rows

// In shared memory. Rows have zeros past the head's size.
struct alignas(16) Run {
  using Rows = float[kRunTokens][kSide];

  Rows queries, keys, values, outputs;
  float decays[kRunTokens], writes[kRunTokens];
};

// A lane's features of a row that its warp holds: lane, lane + 32, and so on.
using Features = std::array<float, kLaneFeatures>;

__device__ inline int feature(int i) { return threadIdx.x % kWarpSize + i * kWarpSize; }

__device__ inline Features load_features(const void* data, DType dtype, int64_t start, int size) {
  Features x;
#pragma unroll
  for (int i = 0; i < kLaneFeatures; ++i)
    x[i] = feature(i) < size ? load_float(data, dtype, start + feature(i)) : 0;
  return x;
}

__device__ inline float squares(const Features& x) { return lane_sum<kWarpSize>(dot(x, x)); }
__device__ inline float inverse_root(float x) { return ptx::fast_reciprocal(sqrtf(x)); }
__device__ inline float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// What a warp does for its token.
struct Token {
  const GatedDelta& p;
  int64_t sequence, position;
  int head, place;  // in the run

  __device__ int64_t start(const TokenRows& rows) const {
    return sequence * rows.sequence_stride + position * rows.token_stride;
  }
  __device__ Features load(const TokenRows& rows, int column, int size) const {
    return load_features(rows.data, p.dtype, start(rows) + column, size);
  }
  __device__ float of_head(const TokenRows& rows) const {
    return load_float(rows.data, p.dtype, start(rows) + head);
  }
  __device__ float of_head(const FloatVector& v) const { return load_float(v.data, v.dtype, head); }

  __device__ void prepare(Run& run) const {
    const int first = head / (p.heads / p.key_heads) * p.key_dim, width = p.key_heads * p.key_dim;
    const Features query = load(p.qkv, first, p.key_dim),
                   key = load(p.qkv, width + first, p.key_dim),
                   value = load(p.qkv, 2 * width + head * p.value_dim, p.value_dim);
    const float write = of_head(p.write), step = of_head(p.step) + of_head(p.step_bias),
                log_rate = of_head(p.log_rate);
    const float query_factor = inverse_root((squares(query) + kUnitEps) * p.key_dim),
                key_factor = inverse_root(squares(key) + kUnitEps);
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) {
      run.queries[place][feature(i)] = query[i] * query_factor;
      run.keys[place][feature(i)] = key[i] * key_factor;
      run.values[place][feature(i)] = value[i];
    }
    if (feature(0) == 0) {
      run.decays[place] = expf(-expf(log_rate) * softplus(step));
      run.writes[place] = sigmoid(write);
    }
  }

  // y = norm(output) * silu(gate)
  __device__ void finish(const Run& run) const {
    const int dim = p.value_dim;
    const Features gate = load(p.gate, head * dim, dim),
                   weight = load_features(p.norm_weight.data, p.norm_weight.dtype, 0, dim),
                   output = load_features(run.outputs[place], DType::f32, 0, dim);
    const float factor = inverse_root(squares(output) * ptx::fast_reciprocal(dim) + p.eps);
    const int64_t row = (sequence * p.length + position) * p.heads + head;
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) {
      const float y = output[i] * factor * weight[i] * (gate[i] * sigmoid(gate[i]));
      if (feature(i) < dim) store_float(p.y, p.dtype, row * dim + feature(i), y);
    }
  }
};

// A thread's quarter of a column of the state. The lanes of a column take turns at four rows each,
// so that they read a key from different banks, 16 bytes at a time.
class Column {
 public:
  __device__ Column(float* state, int rows, int columns)
      : state_(state), rows_(rows), columns_(columns) {
    for_each_number([&](float& s, bool exists, int at) { s = exists ? state_[at] : 0; });
  }

  __device__ void store() {
    for_each_number([&](float& s, bool exists, int at) {
      if (exists) state_[at] = s;
    });
  }

  __device__ void take(Run& run, int token) {
    const float decay = run.decays[token];
    float recalled[4] = {}, output[4] = {};
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const auto key = quad(run.keys[token], q);
#pragma unroll
      for (int i = 0; i < 4; ++i) recalled[i] = fmaf(key[i], s_[q][i], recalled[i]);
    }
    const float value = run.values[token][column()];
    const float change = fmaf(-decay, total(recalled), value) * run.writes[token];
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const auto key = quad(run.keys[token], q), query = quad(run.queries[token], q);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        s_[q][i] = fmaf(key[i], change, decay * s_[q][i]);
        output[i] = fmaf(query[i], s_[q][i], output[i]);
      }
    }
    const float sum = total(output);
    if (first_row(0) == 0) run.outputs[token][column()] = sum;
  }

 private:
  __device__ static int column() { return threadIdx.x / kColumnLanes; }
  __device__ static int first_row(int q) {
    return (q * kColumnLanes + threadIdx.x % kColumnLanes) * 4;
  }
  __device__ static std::array<float, 4> quad(const float* row, int q) {
    const float4 v = *reinterpret_cast<const float4*>(row + first_row(q));
    return {v.x, v.y, v.z, v.w};
  }
  __device__ static float total(const float (&sums)[4]) {
    return lane_sum<kColumnLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // f(number, whether the head has it, its place in the state)
  template <class F>
  __device__ void for_each_number(F f) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row(q) + i;
        f(s_[q][i], row < rows_ && column() < columns_, row * columns_ + column());
      }
    }
  }

  float* state_;
  int rows_, columns_;
  float s_[kQuads][4];
};

__global__ void __launch_bounds__(kThreads, 1)
    gated_delta_kernel(const __grid_constant__ GatedDelta p) {
  const int size = p.key_dim * p.value_dim, warp = threadIdx.x / kWarpSize;
  float* state = p.state + int64_t{blockIdx.x} * size;
  prefetch(state, DType::f32, size);
  follow_earlier_kernels();
  Run& run = *reinterpret_cast<Run*>(ptx::shared_memory());
  Column column(state, p.key_dim, p.value_dim);
  const bool has_columns = warp * (kWarpSize / kColumnLanes) < p.value_dim;
  for (int64_t first = 0; first < p.length; first += kRunTokens) {
    const int tokens = p.length - first < kRunTokens ? p.length - first : kRunTokens;
    const Token token{p, blockIdx.x / p.heads, first + warp, int(blockIdx.x % p.heads), warp};
    if (warp < tokens) token.prepare(run);
    ptx::sync_block();
#pragma unroll 1
    for (int i = 0; has_columns && i < tokens; ++i) column.take(run, i);
    ptx::sync_block();
    if (warp < tokens) token.finish(run);
  }
  column.store();
}

}  // namespace

void gated_delta(const Queue& queue, const GatedDelta& p) {
  launch<gated_delta_kernel>(queue,
                             {.blocks = p.batch * p.heads,
                              .threads = kThreads,
                              .shared_bytes = sizeof(Run),
                              .starts_early = true},
                             p);
}

}  // namespace tq::cuda::layer
