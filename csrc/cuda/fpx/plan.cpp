#include "cuda/fpx/plan.h"

#include <array>
#include <cmath>
#include <map>
#include <stdexcept>

namespace tq::cuda::fpx {
namespace {

// A model of the kernels' time, in cycles. It only has to rank plans; benchmarks/cuda_plans.py
// shows what its choices lose against the best.
constexpr double kWgmmaRate = 2048;     // multiply-adds a cycle in a multiprocessor
constexpr double kMmaRate = 1024;       //
constexpr double kDecodeCycles = 30;    // of a multiprocessor, for one weight tile
constexpr double kL2Rate = 32;          // bytes a cycle into each multiprocessor
constexpr double kLatency = 1200;       // of memory under load
constexpr double kBlockCycles = 1500;   // to start a block and fill its ring
constexpr double kOutputCycles = 0.08;  // for each sum that a block shares and collects
constexpr double kClusterCycles = 1000;
constexpr double kSecondKernelCycles = 4000;

double estimate_cycles(const Plan& plan, const Device& device, const WeightShape& shape,
                       int tokens) {
  const Tiling& t = kTilings[plan.tiling];
  const bool clustered = plan.splits > 1 && device.level >= Level::sm90;
  const int multiprocessors =
      clustered ? device.clusters[plan.splits] * plan.splits : device.multiprocessors;
  const double blocks = t.blocks(tokens, shape.rows) * plan.splits;
  const double turns = std::ceil(blocks / multiprocessors);
  const int fitting = device.shared_bytes / t.shared_bytes(shape.bits(), device.level);
  const double waves = std::ceil(turns / std::min(fitting, t.resident));

  // One step of the ring is bound by the tensor cores, by decoding or by L2.
  const int steps = ceil_div(ceil_div(shape.column_tiles(), plan.splits), t.column_warps);
  const int step_tiles = t.row_tiles() * t.column_warps, live_tokens = std::min(tokens, t.tokens);
  const double multiply = double(step_tiles) * kTileRows * kTileColumns * t.tokens /
                          (t.engine == Engine::wgmma ? kWgmmaRate : kMmaRate);
  const double load =
      (t.weight_stage_bytes(shape.bits()) + t.x_stage_bytes() * live_tokens / t.tokens) / kL2Rate;
  const double step = std::hypot(multiply, step_tiles * kDecodeCycles, load);

  const double computing = turns * steps * step;
  const double waiting = waves * steps * kLatency / (t.stages_at(device.level) - 1);
  const double reading = double(shape.tiles()) * tile_bytes(shape.bits()) / device.memory_rate;
  // Never quite hidden behind the largest, which breaks ties towards the plan with more slack.
  const double streaming = std::max({computing, waiting, reading}) + (computing + waiting) / 10;

  const double ends = waves * (kBlockCycles + (clustered ? kClusterCycles : 0)) +
                      turns * kOutputCycles * live_tokens * t.rows() * t.column_warps;
  if (plan.splits == 1 || clustered) return streaming + ends;
  const double partial_bytes = 4.0 * plan.splits * tokens * shape.rows;
  return streaming + ends + kSecondKernelCycles + 2 * partial_bytes / device.memory_rate;
}

}  // namespace

bool is_possible(const Plan& plan, const Device& device, const WeightShape& shape) {
  if (plan.tiling < 0 || plan.tiling >= kTilingCount) return false;
  if (plan.splits < 1 || plan.splits > std::clamp(shape.column_tiles(), 1, kMaxSplits))
    return false;
  if (plan.splits > 1 && device.level >= Level::sm90 && device.clusters[plan.splits] == 0)
    return false;
  const Tiling& tiling = kTilings[plan.tiling];
  // The copy engine takes no empty matrix, and its coordinates have 32 bits.
  const int64_t row_words = int64_t{shape.column_tiles()} * tile_bytes(shape.bits()) / 4;
  const bool hopper = device.level == Level::sm90a && row_words > 0 && row_words <= INT32_MAX;
  return (tiling.engine == Engine::mma || hopper) &&
         tiling.shared_bytes(shape.bits(), device.level) <= device.shared_bytes;
}

Plan choose_plan(const Device& device, const WeightShape& shape, int tokens) {
  Plan best{};
  double least = INFINITY;
  for (int tiling = 0; tiling < kTilingCount; ++tiling) {
    // With two full waves of blocks, the last one's idle time is less than a split would cost.
    const Tiling& t = kTilings[tiling];
    const bool full = t.blocks(tokens, shape.rows) >= 2 * t.resident * device.multiprocessors;
    for (int splits = 1; splits <= (full ? 1 : kMaxSplits); ++splits) {
      const Plan plan{tiling, splits};
      if (!is_possible(plan, device, shape)) continue;
      const double cycles = estimate_cycles(plan, device, shape, tokens);
      if (cycles < least) best = plan, least = cycles;
    }
  }
  if (least == INFINITY) throw std::runtime_error("no FPx kernel fits this GPU's shared memory");
  return best;
}

Plan remembered_plan(const Device& device, const WeightShape& shape, int tokens) {
  constexpr size_t kMostPlans = 1024;
  thread_local std::map<std::array<int, 5>, Plan> plans;
  const std::array key{device.index, shape.bits(), shape.rows, shape.columns, tokens};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[key] = choose_plan(device, shape, tokens);
}

}  // namespace tq::cuda::fpx
