// Tokens are prepared once, a batch at a time. A task is then one tile of rows by one span of
// tokens over the whole of K, so no sum is ever split between threads.
#include "cpu/linear/linear.h"

#include <algorithm>

#include "cpu/scratch.h"

namespace tq::cpu {
namespace {

// How many spans to cut `tokens` into: as few as fit, unless that would leave threads idle.
int64_t span_count(const Multiplier& multiplier, int64_t tokens, int64_t tiles, int threads) {
  constexpr int kTasksPerThread = 2;
  const int64_t wanted = threads > 1 ? ceil_div(kTasksPerThread * threads, tiles) : 1;
  const int64_t most = ceil_div(tokens, multiplier.tile_tokens());
  return std::max(ceil_div(tokens, kMaxSpanTokens), std::min(wanted, most));
}

void run_batch(const Machine& machine, const Linear& problem, const Multiplier& multiplier,
               int64_t start, int64_t count) {
  const Weight& weight = problem.layer.weight;
  Tokens tokens{nullptr, count};
  ScratchPlan plan;
  plan.add(&tokens.data, count * multiplier.token_bytes());
  plan.allocate();
  const void* x = advanced(problem.x, problem.dtype, start * weight.columns);
  multiplier.prepare_all(machine.threads, x, tokens);

  const bool decode = multiplier.decodes(count);
  const double work = multiplier.work(weight.rows, count);
  const int threads = useful_threads(machine.threads, work);
  const int grain = multiplier.row_grain(count, weight.rows / threads);
  const int64_t tiles = ceil_div(weight.rows, grain);
  const int64_t spans = decode ? 1 : span_count(multiplier, count, tiles, threads);
  const Rows y{problem.y, weight.rows, problem.dtype};
  for_each_task(machine.threads, spans * tiles, work, [&](int64_t task) {
    const int64_t span = task / tiles, row = task % tiles * grain;
    const int64_t first = count * span / spans;
    const int taken = count * (span + 1) / spans - first;
    multiplier.project(problem.layer, row, std::min<int64_t>(grain, weight.rows - row), tokens,
                       {first, taken, decode}, y.from(start + first, row));
  });
}

Multiplier multiplier_for(const Machine& machine, const Linear& problem) {
  const Weight& weight = problem.layer.weight;
  return {machine.kernels, *weight.format, weight.columns, problem.dtype, problem.int8};
}

}  // namespace

void linear(const Machine& machine, const Linear& problem) {
  if (problem.layer.weight.rows == 0) return;
  const Multiplier multiplier = multiplier_for(machine, problem);
  for_each_batch(problem.tokens, multiplier.token_bytes(), [&](int64_t start, int64_t count) {
    run_batch(machine, problem, multiplier, start, count);
  });
}

void linears(const Machine& machine, const std::array<Linear, 3>& problems) {
  struct Share {
    const Linear& problem;
    Multiplier multiplier;
    Tokens tokens;
    int64_t grain, first_task;
  };
  const int count = std::min<int64_t>(problems[0].tokens, INT32_MAX);
  const auto share_of = [&](const Linear& p) {
    return Share{p, multiplier_for(machine, p), {nullptr, count}};
  };
  Share shares[] = {share_of(problems[0]), share_of(problems[1]), share_of(problems[2])};
  if (count == 0 ||
      !std::ranges::all_of(shares, [&](const Share& s) { return s.multiplier.decodes(count); })) {
    for (const Linear& problem : problems) linear(machine, problem);
    return;
  }
  ScratchPlan plan;
  double work = 0;
  int64_t rows = 0, tasks = 0;
  for (Share& s : shares) {
    plan.add(&s.tokens.data, count * s.multiplier.token_bytes());
    work += s.multiplier.work(s.problem.layer.weight.rows, count),
        rows += s.problem.layer.weight.rows;
  }
  plan.allocate();
  for (Share& s : shares) {
    if (&s != shares && shares[0].multiplier.prepares_for(s.multiplier)) {
      s.tokens = shares[0].tokens;
    } else {
      s.multiplier.prepare_all(machine.threads, s.problem.x, s.tokens);
    }
    s.grain = s.multiplier.row_grain(count, rows / useful_threads(machine.threads, work));
    s.first_task = tasks, tasks += ceil_div(s.problem.layer.weight.rows, s.grain);
  }
  for_each_task(machine.threads, tasks, work, [&](int64_t task) {
    const Share& s = shares[(task >= shares[1].first_task) + (task >= shares[2].first_task)];
    const Layer& layer = s.problem.layer;
    const int64_t row = (task - s.first_task) * s.grain;
    s.multiplier.project(layer, row, std::min(s.grain, layer.weight.rows - row), s.tokens,
                         {0, count, true},
                         Rows{s.problem.y, layer.weight.rows, s.problem.dtype}.from(0, row));
  });
}

}  // namespace tq::cpu
