// Tokens are prepared once, a batch at a time. A task is then one tile of rows by one span of
// tokens over the whole of K, so no sum is ever split between threads.
#include "cpu/linear.h"

#include <algorithm>

#include "cpu/scratch.h"

namespace tq::cpu {
namespace {

// How many spans to cut `tokens` into: as few as fit, unless that would leave threads idle.
int64_t span_count(const Multiplier& multiplier, int64_t tokens, int64_t tiles, int threads) {
  constexpr int kTasksPerThread = 2;
  const int64_t wanted = threads > 1 ? ceil_div(kTasksPerThread * threads, tiles) : 1;
  const int64_t most = ceil_div(tokens, multiplier.tile_tokens());
  return std::max(ceil_div(tokens, kMaxTaskTokens), std::min(wanted, most));
}

void finish_tile(const KernelTable& kernels, const Linear& problem, const float* sums, int stride,
                 int64_t row, int rows, int64_t token, int tokens) {
  const Weight& weight = problem.weight;
  const int size = size_of(problem.dtype);
  alignas(64) float bias[kMaxTileRows];
  if (problem.bias) {
    kernels.to_floats(static_cast<const char*>(problem.bias) + row * size, problem.dtype, rows,
                      bias);
  }
  kernels.finish({.sums = sums,
                  .sums_stride = stride,
                  .scales = weight.scales ? weight.scales + row : nullptr,
                  .bias = problem.bias ? bias : nullptr,
                  .rows = tokens,
                  .columns = rows,
                  .y = static_cast<char*>(problem.y) + (token * weight.rows + row) * size,
                  .y_stride = weight.rows,
                  .dtype = problem.dtype});
}

void run_batch(const Machine& machine, const Linear& problem, const Multiplier& multiplier,
               int64_t start, int64_t count) {
  const Weight& weight = problem.weight;
  const Tokens tokens{scratch(count * multiplier.token_bytes()), count};
  const int64_t x_bytes = weight.columns * size_of(problem.dtype);
  for_each_task(machine.threads, count, multiplier.prepare_work(count), [&](int64_t i) {
    const char* x = static_cast<const char*>(problem.x) + (start + i) * x_bytes;
    multiplier.prepare(x, problem.dtype, tokens, i);
  });

  const bool decode = multiplier.decodes(count);
  const double work = multiplier.work(weight.rows, count);
  const int task_rows = decode ? kPanelRows : multiplier.tile_rows();
  const int64_t tiles = ceil_div(weight.rows, task_rows);
  const int64_t spans =
      decode ? 1 : span_count(multiplier, count, tiles, useful_threads(machine.threads, work));
  for_each_task(machine.threads, spans * tiles, work, [&](int64_t task) {
    const int64_t span = task / tiles, row = task % tiles * task_rows;
    const int64_t first = count * span / spans;
    const int taken = count * (span + 1) / spans - first;
    const int rows = std::min<int64_t>(task_rows, weight.rows - row);
    TileSums sums;
    multiplier.multiply(weight, row, rows, tokens, first, taken, decode, sums.values);
    finish_tile(machine.kernels, problem, sums.values, multiplier.tile_rows(), row, rows,
                start + first, taken);
  });
}

}  // namespace

void linear(const Machine& machine, const Linear& problem) {
  const Weight& weight = problem.weight;
  if (problem.tokens == 0 || weight.rows == 0) return;
  const Multiplier multiplier(machine.kernels, *weight.format, weight.columns, problem.int8);
  const int64_t batch = batch_size(problem.tokens, multiplier.token_bytes());
  for (int64_t start = 0; start < problem.tokens; start += batch) {
    run_batch(machine, problem, multiplier, start, std::min(batch, problem.tokens - start));
  }
}

}  // namespace tq::cpu
