// A short convolution along the tokens, with a thread for each channel of each run of tokens.
//
// A run is no shorter than the taps, so only a sequence's first run needs the old state. The same
// thread writes the new one, and no other has to wait for it.
#include "cuda/elements.cuh"
#include "cuda/launch.cuh"
#include "cuda/layer/ops.h"
#include "cuda/layer/sigmoid.cuh"

namespace tq::cuda::layer {
namespace {

constexpr int kRunTokens = 8;
static_assert(kRunTokens >= kMaxTaps);

struct Problem : Convolution {
  int runs;  // of a sequence
};

// One channel of one sequence.
struct Channel {
  const Convolution& p;
  int64_t sequence;
  int channel;

  __device__ int64_t state_start() const { return (sequence * p.channels + channel) * p.taps; }

  __device__ float part(int64_t token, int which) const {
    const int64_t row = sequence * p.x.sequence_stride + token * p.x.token_stride;
    return load_float(p.x.data, p.dtype, row + which * p.channels + channel);
  }

  // The state has those before token 0. A gated one is rounded as the state will hold it.
  __device__ float input(int64_t token) const {
    if (token < 0) return load_float(p.state, p.dtype, state_start() + p.taps + token);
    if (!p.gated) return part(token, 0);
    const float product = part(token, 0) * part(token, 2);
    if (p.dtype == DType::f32) return product;
    const uint16_t bits = round_pair(p.dtype, product, 0);
    return p.dtype == DType::f16 ? to_float<DType::f16>(bits) : to_float<DType::bf16>(bits);
  }
};

// Arrays count tokens back from the newest, so that every index is a constant.
__global__ void __launch_bounds__(256, 1) causal_conv_kernel(const __grid_constant__ Problem p) {
  follow_earlier_kernels();
  const int64_t item = thread_item(), run = item / p.channels;
  if (run >= p.batch * p.runs) return;
  const Channel own{p, run / p.runs, int(item % p.channels)};
  const int64_t first = run % p.runs * kRunTokens;

  float weight[kMaxTaps] = {}, window[kMaxTaps] = {}, last[kMaxTaps] = {};
#pragma unroll
  for (int back = 0; back < kMaxTaps; ++back) {
    if (back >= p.taps) continue;
    weight[back] = load_float(p.weight, p.dtype, (own.channel + int64_t{1}) * p.taps - 1 - back);
    window[back] = own.input(first - 1 - back);
    if (first == 0) last[back] = own.input(p.length - 1 - back);
  }
  const float bias = p.bias ? load_float(p.bias, p.dtype, own.channel) : 0;

#pragma unroll 1
  for (int64_t token = first; token < first + kRunTokens && token < p.length; ++token) {
#pragma unroll
    for (int back = kMaxTaps - 1; back > 0; --back) window[back] = window[back - 1];
    window[0] = own.input(token);
    float sum = bias;
#pragma unroll
    for (int back = kMaxTaps - 1; back >= 0; --back) {
      if (back < p.taps) sum = fmaf(weight[back], window[back], sum);
    }
    if (p.silu) sum *= sigmoid(sum);
    if (p.gated) sum *= own.part(token, 1);
    store_float(p.y, p.dtype, (own.sequence * p.length + token) * p.channels + own.channel, sum);
  }

#pragma unroll
  for (int back = 0; back < kMaxTaps; ++back) {
    if (first == 0 && back < p.taps)
      store_float(p.state, p.dtype, own.state_start() + p.taps - 1 - back, last[back]);
  }
}

}  // namespace

void causal_conv(const Queue& queue, const Convolution& p) {
  const int64_t runs = (p.length + kRunTokens - 1) / kRunTokens;
  if (runs > INT32_MAX) throw std::runtime_error("the tensors are too large for one launch");
  launch<causal_conv_kernel>(queue, early_grid_for_items(p.batch * runs * p.channels),
                             Problem{p, int(runs)});
}

}  // namespace tq::cuda::layer
