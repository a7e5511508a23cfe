#include "cuda/hooks.h"

#include "cuda/attention/plan.h"
#include "cuda/linear/plan.h"
#include "cuda/probes.h"

namespace tq::cuda {

namespace {

// `use` counts the values of Use.
Job job_of(const char* format_name, int use, int sums, int depth, int tokens) {
  for (const Format& format : kFormats) {
    if (format.name == format_name)
      return {Use(use), range_of(format), tile_bytes(format), sums, depth, tokens};
  }
  throw std::runtime_error(std::string(format_name) + " is no format");
}

void write_plan(std::ostream& out, const MatmulPlan& plan) {
  const Tiling& t = kTilings[plan.tiling];
  out << plan.tiling << ' ' << plan.splits << ' ' << (t.engine == Engine::mma ? "mma" : "wgmma")
      << ' ' << t.tokens << ' ' << t.rows() << '\n';
}

void write_plan(std::ostream& out, const attention::Plan& plan) {
  constexpr const char* kEngines[] = {"wgmma", "decode", "mma", "tf32", "fma"};
  const attention::Tiling& t = attention::kTilings[plan.tiling];
  out << plan.tiling << ' ' << plan.splits << ' ' << kEngines[int(t.engine)] << ' ' << t.dim << ' '
      << t.rows() << ' ' << t.keys() << '\n';
}

}  // namespace

// A negative tiling gives the choice back to the planner.
TQ_EXPORT void tq_cuda_force_plan(int tiling, int splits) {
  forced_plan() = tiling < 0 ? std::nullopt : std::optional(MatmulPlan{tiling, splits});
}

// A line for the planner's choice, then one for each plan that the device can run.
TQ_EXPORT const char* tq_cuda_plans(int index, const char* format, int use, int sums, int depth,
                                    int tokens) {
  return answer([&](std::ostream& out) {
    const Device& device = use_device(index);
    const Job job = job_of(format, use, sums, depth, tokens);
    write_plan(out, choose_plan(device, job));
    for (int tiling = 0; tiling < kTilingCount; ++tiling) {
      for (int splits = 1; splits <= kMaxSplits; ++splits) {
        if (is_possible({tiling, splits}, device, job)) write_plan(out, MatmulPlan{tiling, splits});
      }
    }
  });
}

// A line for each of the planner's constants, with its name and value.
TQ_EXPORT const char* tq_cuda_costs() {
  return answer([](std::ostream& out) {
#define TQ_LINE(name, value) out << #name " " << value << '\n';
    TQ_COSTS(TQ_LINE)
#undef TQ_LINE
  });
}

// What a forward plan would take, were these the constants.
TQ_EXPORT const char* tq_cuda_estimate(int index, const char* format, int sums, int depth,
                                       int tokens, int tiling, int splits, const Costs* costs) {
  return answer([&](std::ostream& out) {
    const Job job = job_of(format, 0, sums, depth, tokens);
    const Device& device = use_device(index);
    if (!is_possible({tiling, splits}, device, job))
      throw std::runtime_error("the plan does not fit this device and weight");
    out << std::fixed << estimate_cycles({tiling, splits}, device, job, *costs);
  });
}

TQ_EXPORT void tq_cuda_force_attention_plan(int tiling, int splits) {
  attention::forced_plan() =
      tiling < 0 ? std::nullopt : std::optional(attention::Plan{tiling, splits});
}

// A line for the plan of this thread's last attention, then one for each tiling.
TQ_EXPORT const char* tq_cuda_attention_plans() {
  return answer([](std::ostream& out) {
    write_plan(out, attention::last_plan());
    for (int tiling = 0; tiling < attention::kTilingCount; ++tiling)
      write_plan(out, attention::Plan{tiling, 1});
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
