#include "cpu/layer/recurrent.h"

#include <cmath>

#include "cpu/linear/multiplier.h"
#include "cpu/scratch.h"

namespace tq::cpu {
namespace {

// What a tap or a number of the state costs, in the streamed weights of threads.h.
constexpr double kElementWork = 4;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// A smaller one would leave nothing of the state but subnormal numbers, which are slow.
float decay_of(float exponent) { return exponent < -60 ? 0 : std::exp(exponent); }

// One head of one sequence.
class DeltaHead {
 public:
  DeltaHead(const KernelTable& kernels, const GatedDelta& p, int64_t sequence, int head)
      : kernels_(kernels), p_(p), sequence_(sequence), head_(head) {
    rate_ = std::exp(number(p.log_rate));
    step_bias_ = number(p.step_bias);
    kernels.to_floats(p.norm_weight.data, p.norm_weight.dtype, p.value_dim, norm_weight_);
  }

  void walk() const {
    DeltaRun& run = thread_buffer<DeltaRun>();
    float* state = p_.state + (sequence_ * p_.heads + head_) * p_.key_dim * p_.value_dim;
    run.key_dim = p_.key_dim, run.value_dim = p_.value_dim;
    for (int64_t start = 0; start < p_.length; start += kRunTokens) {
      run.tokens = std::min<int64_t>(kRunTokens, p_.length - start);
      for (int i = 0; i < run.tokens; ++i) prepare(start + i, run, i);
      kernels_.delta_rule(run, state);
      for (int i = 0; i < run.tokens; ++i) finish(start + i, run.values[i]);
    }
  }

 private:
  float number(const FloatVector& of_heads) const {
    float value;
    kernels_.to_floats(advanced(of_heads.data, of_heads.dtype, head_), of_heads.dtype, 1, &value);
    return value;
  }

  void read(const TokenRows& rows, int64_t token, int64_t column, int count, float* out) const {
    const int64_t at = sequence_ * rows.sequence_stride + token * rows.token_stride + column;
    kernels_.to_floats(advanced(rows.data, p_.dtype, at), p_.dtype, count, out);
  }

  float squares(const float* x, int count) const {
    float sum;
    kernels_.dot_rows(x, x, DType::f32, 1, count, &sum);
    return sum;
  }

  // Counts the heads of queries, and then those of keys.
  void read_with_length(float length, int64_t token, int64_t head, float* out) const {
    const int dim = p_.key_dim;
    read(p_.qkv, token, head * dim, dim, out);
    const float factor = length / std::sqrt(squares(out, dim) + kUnitEps);
    for (int i = 0; i < dim; ++i) out[i] *= factor;
  }

  void prepare(int64_t token, DeltaRun& run, int i) const {
    const int key_head = head_ / (p_.heads / p_.key_heads);
    read_with_length(1 / std::sqrt(float(p_.key_dim)), token, key_head, run.queries[i]);
    read_with_length(1, token, p_.key_heads + key_head, run.keys[i]);
    read(p_.qkv, token, 2 * p_.key_heads * p_.key_dim + head_ * p_.value_dim, p_.value_dim,
         run.values[i]);
    float write, step;
    read(p_.write, token, head_, 1, &write);
    read(p_.step, token, head_, 1, &step);
    run.writes[i] = 1 / (1 + std::exp(-write));
    run.decays[i] = decay_of(-rate_ * softplus(step + step_bias_));
  }

  // y = norm(output) * silu(gate)
  void finish(int64_t token, float* output) const {
    const int dim = p_.value_dim;
    const float factor = 1 / std::sqrt(squares(output, dim) / dim + p_.eps);
    for (int i = 0; i < dim; ++i) output[i] *= factor;
    float gate[kMaxStateSide];
    read(p_.gate, token, head_ * dim, dim, gate);
    kernels_.apply_gating({Gating::Kind::silu}, gate, 0, output, 0, 1, dim);
    const int64_t row = (sequence_ * p_.length + token) * p_.heads + head_;
    void* y = static_cast<char*>(p_.y) + row * dim * size_of(p_.dtype);
    kernels_.finish({gate, 0, norm_weight_, nullptr, 1, dim, y, 0, nullptr, p_.dtype});
  }

  const KernelTable& kernels_;
  const GatedDelta& p_;
  const int64_t sequence_;
  const int head_;
  float rate_, step_bias_, norm_weight_[kMaxStateSide];
};

}  // namespace

void causal_conv(const Machine& machine, const Convolution& p) {
  const int64_t parts = ceil_div(p.channels, kConvChannels);
  const double work = kElementWork * p.batch * (p.length + 1) * p.channels * p.taps;
  for_each_task(machine.threads, p.batch * parts, work, [&](int64_t task) {
    const int first = task % parts * kConvChannels;
    machine.kernels.convolve(p, task / parts, first, std::min(kConvChannels, p.channels - first));
  });
}

void gated_delta(const Machine& machine, const GatedDelta& p) {
  const double work = kElementWork * p.batch * p.length * p.heads * p.key_dim * p.value_dim;
  for_each_task(machine.threads, p.batch * p.heads, work, [&](int64_t task) {
    DeltaHead(machine.kernels, p, task / p.heads, task % p.heads).walk();
  });
}

}  // namespace tq::cpu
