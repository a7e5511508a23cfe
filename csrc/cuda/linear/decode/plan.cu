#include "cuda/chunks.cuh"
#include "cuda/linear/decode/shared.cuh"
#include "cuda/linear/plan.h"

namespace tq::cuda::decode {
namespace {

// Sorted groups differ in size and some are empty, so smaller blocks even out their work.
constexpr int kSortedWaves = 4;
constexpr int kReservedSharedBytes = 1024;  // that the system takes for each block

// One block for each multiprocessor if that can be, since each stages x for itself.
void deal_out_units(Product& p, const Device& device) {
  Plan& plan = p.plan;
  const int unit_strips = p.results.is_gated ? 2 : 1;
  plan.units = 0;
  for (int i = 0; i < (p.results.is_gated ? 1 : p.part_count); ++i)
    plan.units += p.parts[i].strips();
  const int waves = p.routes.groups ? kSortedWaves : 1;
  const int at_once = std::max(waves * device.multiprocessors / p.routes.groups_or_one(), 1);
  const int fewest = ceil_div(plan.units, kMostStrips / unit_strips);
  plan.blocks = std::min(round_up(fewest, at_once), plan.units);
  plan.most_strips = ceil_div(plan.units, std::max(plan.blocks, 1)) * unit_strips;
}

void cut_into_panels(Product& p, const Device& device) {
  const int room = device.shared_bytes / resident_at(device.level) - kReservedSharedBytes;
  p.plan.panel_steps = 0;
  const int fitting = (room - shared_bytes(p)) / (p.tokens * kStepXBytes);
  p.plan.panels = ceil_div(p.steps(), fitting);
  p.plan.panel_steps = ceil_div(p.steps(), p.plan.panels);
}

}  // namespace

bool can_multiply(const Product& p, const OperandKind& kind) {
  const bool is_one_weight = p.results.is_gated && p.part_count == 1;
  return p.tokens <= kMaxTokens && kind.terms == 1 && p.x.columns > 0 && !forced_plan() &&
         are_chunks(2 * int64_t{p.x.columns}, p.x.data, p.norm.weight) &&
         !(p.x_is_wide() && p.norm.weight) && (!is_one_weight || p.parts[0].can_halve());
}

void multiply(const Queue& queue, Product p) {
  if (p.results.is_gated && p.part_count == 1)
    p.parts[p.part_count++] = p.parts[0].halve(p.results.dtype);
  deal_out_units(p, queue.device);
  cut_into_panels(p, queue.device);
  (p.x.dtype == DType::bf16 ? launch_kernel<DType::bf16> : launch_kernel<DType::f16>)(queue, p);
}

}  // namespace tq::cuda::decode
