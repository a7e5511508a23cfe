#include "cuda/linear/plan.h"

#include <array>
#include <cmath>
#include <map>
#include <stdexcept>

namespace tq::cuda {
namespace {

// A model of the kernels' time, in cycles. It only has to rank plans; benchmarks/cuda_plans.py
// shows what its choices lose against the best.
constexpr double kWgmmaRate = 2048;     // multiply-adds a cycle in a multiprocessor
constexpr double kMmaRate = 1024;       //
constexpr double kDecodeCycles = 30;    // of a multiprocessor, for one weight tile
constexpr double kGgmlFactor = 1.3;     // on multiplying, for the scales of its groups
constexpr double kGgmlStepCycles = 20;  // for each warp in a step, since GGML decodes with no slack
constexpr double kL2Rate = 32;          // bytes a cycle into each multiprocessor
constexpr double kLatency = 1200;       // of memory under load
constexpr double kBlockCycles = 1500;   // to start a block and fill its ring
constexpr double kOutputCycles = 0.08;  // for each sum that a block shares and collects
constexpr double kClusterCycles = 1000;
constexpr double kSecondKernelCycles = 4000;

double estimate_cycles(const MatmulPlan& plan, const Device& device, const WeightShape& shape,
                       int tokens, int groups) {
  const Tiling& t = kTilings[plan.tiling];
  const TileBytes bytes = tile_bytes(shape.format);
  const bool clustered = plan.splits > 1 && device.level >= Level::sm90;
  const int multiprocessors =
      clustered ? device.clusters[plan.splits] * plan.splits : device.multiprocessors;
  const double blocks = double(t.blocks(tokens, shape.rows)) * groups * plan.splits;
  const double turns = std::ceil(blocks / multiprocessors);
  const int fitting = device.shared_bytes / t.shared_bytes(bytes.staged(), device.level);
  const double waves = std::ceil(turns / std::min(fitting, t.resident));

  // One step of the ring is bound by the tensor cores, by decoding or by L2.
  const int steps = ceil_div(ceil_div(shape.column_tiles(), plan.splits), t.column_warps);
  const int step_tiles = t.row_tiles() * t.column_warps, live_tokens = std::min(tokens, t.tokens);
  const double multiply = double(step_tiles) * kTileRows * kTileColumns * t.tokens /
                          (t.engine == Engine::wgmma ? kWgmmaRate : kMmaRate);
  const double load =
      (t.weight_stage_bytes(bytes.staged()) + t.x_stage_bytes() * live_tokens / t.tokens) / kL2Rate;
  const bool is_ggml = !shape.format.is_fpx();
  const double decode =
      step_tiles * kDecodeCycles + is_ggml * kGgmlStepCycles * t.threads() / kWarpSize;
  const double step = std::hypot((is_ggml ? kGgmlFactor : 1) * multiply, decode, load);

  const double computing = turns * steps * step;
  const double waiting = waves * steps * kLatency / (t.stages_at(device.level) - 1);
  const double reading =
      double(groups) * shape.row_tiles() * shape.strip_bytes() / device.memory_rate;
  // Never quite hidden behind the largest, which breaks ties towards the plan with more slack.
  const double streaming = std::max({computing, waiting, reading}) + (computing + waiting) / 10;

  const double ends = waves * (kBlockCycles + (clustered ? kClusterCycles : 0)) +
                      turns * kOutputCycles * live_tokens * t.rows() * t.column_warps;
  if (plan.splits == 1 || clustered) return streaming + ends;
  const double partial_bytes = 4.0 * plan.splits * groups * tokens * shape.rows;
  return streaming + ends + kSecondKernelCycles + 2 * partial_bytes / device.memory_rate;
}

}  // namespace

bool is_possible(const MatmulPlan& plan, const Device& device, const WeightShape& shape) {
  if (plan.tiling < 0 || plan.tiling >= kTilingCount) return false;
  if (plan.splits < 1 || plan.splits > std::clamp(shape.column_tiles(), 1, kMaxSplits))
    return false;
  if (plan.splits > 1 && device.level >= Level::sm90 && device.clusters[plan.splits] == 0)
    return false;
  const Tiling& tiling = kTilings[plan.tiling];
  if (!tiling.serves(shape.format.is_fpx())) return false;
  // The copy engine takes no empty matrix, and its coordinates have 32 bits.
  const int64_t row_words = shape.strip_bytes() / 4;
  const bool hopper = device.level == Level::sm90a && row_words > 0 && row_words <= INT32_MAX;
  return (tiling.engine == Engine::mma || hopper) &&
         tiling.shared_bytes(tile_bytes(shape.format).staged(), device.level) <=
             device.shared_bytes;
}

MatmulPlan choose_plan(const Device& device, const WeightShape& shape, int tokens, int groups) {
  MatmulPlan best{};
  double least = INFINITY;
  for (int tiling = 0; tiling < kTilingCount; ++tiling) {
    // With two full waves of blocks, the last one's idle time is less than a split would cost.
    const Tiling& t = kTilings[tiling];
    const bool full =
        double(t.blocks(tokens, shape.rows)) * groups >= 2 * t.resident * device.multiprocessors;
    for (int splits = 1; splits <= (full ? 1 : kMaxSplits); ++splits) {
      const MatmulPlan plan{tiling, splits};
      if (!is_possible(plan, device, shape)) continue;
      const double cycles = estimate_cycles(plan, device, shape, tokens, groups);
      if (cycles < least) best = plan, least = cycles;
    }
  }
  if (least == INFINITY) throw std::runtime_error("no matmul kernel fits this GPU's shared memory");
  return best;
}

MatmulPlan remembered_plan(const Device& device, const WeightShape& shape, int tokens, int groups) {
  constexpr size_t kMostPlans = 1024;
  thread_local std::map<std::array<int, 6>, MatmulPlan> plans;
  const std::array key{device.index, int(shape.format.id), shape.rows, shape.columns, tokens,
                       groups};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[key] = choose_plan(device, shape, tokens, groups);
}

std::optional<MatmulPlan>& forced_plan() {
  thread_local std::optional<MatmulPlan> plan;
  return plan;
}

}  // namespace tq::cuda
