#include "cuda/linear/plan.h"

#include <array>
#include <cmath>
#include <map>
#include <stdexcept>

namespace tq::cuda {

double estimate_cycles(const MatmulPlan& plan, const Device& device, const Job& job,
                       const Costs& c) {
  const Tiling& t = kTilings[plan.tiling];
  const bool clustered = plan.splits > 1 && device.level >= Level::sm90;
  const int multiprocessors =
      clustered ? device.clusters[plan.splits] * plan.splits : device.multiprocessors;
  const double blocks = double(t.blocks(job.tokens, job.sums)) * job.groups * plan.splits;
  const double turns = std::ceil(blocks / multiprocessors);
  const int fitting = device.shared_bytes / t.shared_bytes(job.bytes, device.level);
  const double waves = std::ceil(turns / std::min(fitting, t.resident));

  // One step of the ring is bound by the tensor cores, by decoding or by L2.
  const int steps = ceil_div(ceil_div(job.steps(), plan.splits), t.column_warps);
  const int step_tiles = t.row_tiles() * t.column_warps;
  const int live_tokens = std::min(job.tokens, t.tokens);
  const double multiply = double(step_tiles) * kTileRows * kTileColumns * t.tokens /
                          (t.engine == Engine::wgmma ? c.wgmma_rate : c.mma_rate);
  const double load =
      (t.weight_stage_bytes(job.bytes) + t.x_stage_bytes() * live_tokens / t.tokens) / c.l2_rate;
  const double decode = step_tiles * (job.range == Range::all ? c.fpx_cycles : c.ggml_cycles);

  const double computing = turns * steps * std::hypot(multiply, decode, load);
  const double waiting = waves * steps * c.latency / (t.stages_at(device.level) - 1);
  const double reading = double(job.groups) * ceil_div(job.sums, kTileRows) * job.steps() *
                         job.bytes.stored() / device.memory_rate;
  // Never quite hidden behind the largest, which breaks ties towards the plan with more slack.
  const double streaming = std::max({computing, waiting, reading}) + (computing + waiting) / 10;

  const double ends = waves * (c.block_cycles + (clustered ? c.cluster_cycles : 0)) +
                      turns * c.output_cycles * live_tokens * t.rows() * t.column_warps;
  if (plan.splits == 1 || clustered) return streaming + ends;
  const double partial_bytes = 4.0 * plan.splits * job.groups * job.tokens * job.sums;
  return streaming + ends + c.second_kernel_cycles + 2 * partial_bytes / device.memory_rate;
}

bool is_possible(const MatmulPlan& plan, const Device& device, const Job& job) {
  if (plan.tiling < 0 || plan.tiling >= kTilingCount) return false;
  if (plan.splits < 1 || plan.splits > std::clamp(job.steps(), 1, kMaxSplits)) return false;
  if (plan.splits > 1 && device.level >= Level::sm90 && device.clusters[plan.splits] == 0)
    return false;
  const Tiling& tiling = kTilings[plan.tiling];
  if (tiling.use != job.use || !tiling.serves(job.range)) return false;
  // The copy engine takes no empty matrix, and its coordinates have 32 bits.
  constexpr int kMostColumns = 1 << 29;
  const bool hopper = device.level == Level::sm90a && job.depth > 0 &&
                      std::max<int64_t>(job.depth, job.sums) <= kMostColumns;
  return (tiling.engine == Engine::mma || hopper) &&
         tiling.shared_bytes(job.bytes, device.level) <= device.shared_bytes;
}

MatmulPlan choose_plan(const Device& device, const Job& job) {
  MatmulPlan best{};
  double least = INFINITY;
  for (int tiling = 0; tiling < kTilingCount; ++tiling) {
    // With two full waves of blocks, the last one's idle time is less than a split would cost.
    const Tiling& t = kTilings[tiling];
    const bool full = double(t.blocks(job.tokens, job.sums)) * job.groups >=
                      2 * t.resident * device.multiprocessors;
    for (int splits = 1; splits <= (full ? 1 : kMaxSplits); ++splits) {
      const MatmulPlan plan{tiling, splits};
      if (!is_possible(plan, device, job)) continue;
      const double cycles = estimate_cycles(plan, device, job);
      if (cycles < least) best = plan, least = cycles;
    }
  }
  if (least == INFINITY) throw std::runtime_error("no matmul kernel fits this GPU's shared memory");
  return best;
}

MatmulPlan remembered_plan(const Device& device, const Job& job) {
  constexpr size_t kMostPlans = 1024;
  using Key = std::array<int64_t, 9>;
  thread_local std::map<Key, MatmulPlan> plans;
  const Key key{device.index, int(job.use), int(job.range), job.bytes.body, job.bytes.header,
                job.sums,     job.depth,    job.tokens,     job.groups};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[key] = choose_plan(device, job);
}

std::optional<MatmulPlan>& forced_plan() {
  thread_local std::optional<MatmulPlan> plan;
  return plan;
}

}  // namespace tq::cuda
