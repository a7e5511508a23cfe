#include "cuda/hooks.h"

#include "cuda/probes.h"

namespace tq::cuda {

std::optional<fpx::Plan>& forced_plan() {
  thread_local std::optional<fpx::Plan> plan;
  return plan;
}

namespace {

void write_plan(std::ostream& out, const fpx::Plan& plan) {
  const fpx::Tiling& t = fpx::kTilings[plan.tiling];
  out << plan.tiling << ' ' << plan.splits << ' '
      << (t.engine == fpx::Engine::mma ? "mma" : "wgmma") << ' ' << t.tokens << ' ' << t.rows()
      << '\n';
}

}  // namespace

// A negative tiling gives the choice back to the planner.
TQ_EXPORT void tq_cuda_force_plan(int tiling, int splits) {
  forced_plan() = tiling < 0 ? std::nullopt : std::optional(fpx::Plan{tiling, splits});
}

// A line for the planner's choice, then one for each plan that the device can run.
TQ_EXPORT const char* tq_cuda_plans(int index, const char* format, int rows, int columns,
                                    int tokens) {
  return answer([&](std::ostream& out) {
    const Device& device = use_device(index);
    const fpx::WeightShape shape = shape_of(format, rows, columns);
    write_plan(out, fpx::choose_plan(device, shape, tokens));
    for (int tiling = 0; tiling < fpx::kTilingCount; ++tiling) {
      for (int splits = 1; splits <= fpx::kMaxSplits; ++splits) {
        if (fpx::is_possible({tiling, splits}, device, shape)) write_plan(out, {tiling, splits});
      }
    }
  });
}

TQ_EXPORT const char* tq_cuda_level(int index) {
  return answer([&](std::ostream& out) {
    constexpr const char* kNames[] = {"sm75", "sm80", "sm90", "sm90a"};
    out << kNames[static_cast<int>(use_device(index).level) - static_cast<int>(Level::sm75)];
  });
}

// "ran", or "absent" if the device lacks the primitive.
TQ_EXPORT const char* tq_cuda_probe(int index, void* stream, const char* name,
                                    const uint32_t* input, uint32_t* output) {
  return answer([&](std::ostream& out) {
    out << (run_probe({use_device(index), stream}, name, input, output) ? "ran" : "absent");
  });
}

}  // namespace tq::cuda
