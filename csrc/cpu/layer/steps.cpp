#include "cpu/layer/steps.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace tq::cpu {
namespace {

// An element costs about as much as streaming this many weights, the unit of threads.h.
constexpr double kElementWork = 8;

// Calls step(token, scratch), where scratch has `floats` floats.
template <class Step>
void for_each_token(const Machine& machine, int64_t tokens, int64_t floats, double token_work,
                    const Step& step) {
  constexpr int64_t kTaskTokens = 8;
  for_each_task(machine.threads, ceil_div(tokens, kTaskTokens), tokens * token_work,
                [&](int64_t task) {
                  thread_local std::vector<float> scratch;
                  scratch.resize(std::max<size_t>(scratch.size(), floats));
                  const int64_t end = std::min(tokens, (task + 1) * kTaskTokens);
                  for (int64_t t = task * kTaskTokens; t < end; ++t) step(t, scratch.data());
                });
}

void store_rows(const KernelTable& kernels, const float* values, int64_t rows, int64_t columns,
                Rows y) {
  kernels.finish({.sums = values,
                  .sums_stride = columns,
                  .scales = nullptr,
                  .bias = nullptr,
                  .rows = rows,
                  .columns = columns,
                  .y = y.data,
                  .y_stride = y.stride,
                  .y_index = nullptr,
                  .dtype = y.dtype});
}

void normalize(const KernelTable& kernels, const Norm& norm, float* __restrict row) {
  const int64_t size = norm.weight.size();
  float squares;
  kernels.dot_rows(row, row, DType::f32, 1, size, &squares);
  const float factor = 1 / std::sqrt(squares / size + norm.epsilon);
  const float* weight = norm.weight.data();
  for (int64_t i = 0; i < size; ++i) row[i] = row[i] * factor * weight[i];
}

void rotate(float* __restrict head, const float* cos, const float* sin, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[half + i] + first * sin[half + i];
  }
}

// Ties go to the lowest id. A NaN makes every share NaN, and leaves the ids in range.
void choose(float* logits, const Route& r, int32_t* ids, float* shares) {
  const float largest = *std::max_element(logits, logits + r.experts);
  float total = 0, chosen = 0;
  for (int64_t e = 0; e < r.experts; ++e) total += logits[e] = std::exp(logits[e] - largest);
  for (int64_t k = 0; k < r.top_k; ++k) {
    float* best = std::max_element(logits, logits + r.experts);
    ids[k] = best - logits;
    chosen += shares[k] = *best;
    *best = -1;
  }
  const float divisor = r.renormalize && !std::isnan(total) ? chosen : total;
  for (int64_t k = 0; k < r.top_k; ++k) shares[k] /= divisor;
}

}  // namespace

void add_and_norm(const Machine& machine, const Norm* norm, const AddAndNorm& p) {
  const KernelTable& kernels = machine.kernels;
  const int64_t size = p.size;
  const Rows sum{p.sum, size, p.dtype}, y{p.y, size, p.dtype};
  for_each_token(machine, p.tokens, 2 * size, kElementWork * size, [&](int64_t t, float* row) {
    kernels.to_floats(advanced(p.x, p.dtype, t * size), p.dtype, size, row);
    if (p.update) {
      kernels.to_floats(advanced(p.update, p.dtype, t * size), p.dtype, size, row + size);
      kernels.add_scaled(row + size, p.scale, size, row);
      store_rows(kernels, row, 1, size, sum.from(t, 0));
    }
    if (!norm) return;
    normalize(kernels, *norm, row);
    store_rows(kernels, row, 1, size, y.from(t, 0));
  });
}

void rotate_heads(const Machine& machine, const Norm* norm, const Rotation& p) {
  const KernelTable& kernels = machine.kernels;
  const int64_t width = p.heads * p.head_dim;
  const Rows y{p.y, p.length * p.head_dim, p.dtype};
  const auto step = [&](int64_t t, float* heads) {
    const int64_t sequence = t / p.length, position = t % p.length;
    const int64_t angles = (p.shares_angles ? position : t) * p.rotated;
    float *cos = heads + width, *sin = cos + p.rotated;
    kernels.to_floats(advanced(p.x, p.dtype, t * p.x_stride), p.dtype, width, heads);
    kernels.to_floats(advanced(p.cos, p.dtype, angles), p.dtype, p.rotated, cos);
    kernels.to_floats(advanced(p.sin, p.dtype, angles), p.dtype, p.rotated, sin);
    for (float* head = heads; head < heads + width; head += p.head_dim) {
      if (norm) normalize(kernels, *norm, head);
      rotate(head, cos, sin, p.rotated / 2);
    }
    store_rows(kernels, heads, p.heads, p.head_dim,
               y.from(sequence * p.heads, position * p.head_dim));
  };
  for_each_token(machine, p.batch * p.length, width + 2 * p.rotated, kElementWork * width, step);
}

void join_heads(const Machine& machine, const void* x, void* y, int64_t batch, int64_t length,
                int64_t heads, int64_t head_bytes) {
  for_each_token(machine, batch * length, 0, heads * head_bytes, [&](int64_t t, float*) {
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t row = (t / length * heads + head) * length + t % length;
      std::memcpy(static_cast<char*>(y) + (t * heads + head) * head_bytes,
                  static_cast<const char*>(x) + row * head_bytes, head_bytes);
    }
  });
}

void route(const Machine& machine, const Route& p) {
  const auto step = [&](int64_t t, float* row) {
    float* logits = row + p.hidden;
    machine.kernels.to_floats(advanced(p.x, p.dtype, t * p.hidden), p.dtype, p.hidden, row);
    machine.kernels.dot_rows(row, p.weight, p.weight_dtype, p.experts, p.hidden, logits);
    choose(logits, p, p.ids + t * p.top_k, p.shares + t * p.top_k);
  };
  for_each_token(machine, p.tokens, p.hidden + p.experts, double(p.hidden) * p.experts, step);
}

}  // namespace tq::cpu
