#include "cuda/fpx/plan.h"

namespace tq::cuda::fpx {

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
  return {tokens <= 8 ? 1 : 7, 1};
}

}  // namespace tq::cuda::fpx
