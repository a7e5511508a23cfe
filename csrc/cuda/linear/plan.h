// Chooses the tiled kernel for a matmul, and how many ways to split K.
#pragma once

#include <optional>

#include "cuda/linear/tilings.h"

namespace tq::cuda {

inline constexpr int kMaxSplits = 8;
static_assert(kMaxSplits <= kMaxClusterSize);

// Each of `groups` has so many tokens, and a matrix of its own. A token has `sums` sums, each over
// `depth` values.
struct Job {
  Use use;
  Range range;  // the least of its weights'
  TileBytes bytes;
  int64_t sums;
  int depth;
  int tokens;
  int groups = 1;

  constexpr int steps() const { return ceil_div(depth, kTileColumns); }
};

struct MatmulPlan {
  int tiling;  // index into kTilings
  int splits;
};

// The constants of a model of the kernels' time, in cycles. It only has to rank plans.
// benchmarks/cuda_plans.py shows what its choices lose against the best, and fits these anew.
#define TQ_COSTS(X)                                                          \
  X(wgmma_rate, 2048)    /* multiply-adds a cycle in a multiprocessor */     \
  X(mma_rate, 1024)      /* likewise */                                      \
  X(fpx_cycles, 30)      /* of a multiprocessor, to decode one tile */       \
  X(ggml_cycles, 36)     /* likewise, with its scales */                     \
  X(l2_rate, 32)         /* bytes a cycle into each multiprocessor */        \
  X(latency, 1200)       /* of memory under load */                          \
  X(block_cycles, 1500)  /* to start a block and fill its ring */            \
  X(output_cycles, 0.08) /* for each sum that a block shares and collects */ \
  X(cluster_cycles, 1000)                                                    \
  X(second_kernel_cycles, 4000)

struct Costs {
#define TQ_FIELD(name, value) double name = value;
  TQ_COSTS(TQ_FIELD)
#undef TQ_FIELD
};

double estimate_cycles(const MatmulPlan& plan, const Device& device, const Job& job,
                       const Costs& costs = {});

bool is_possible(const MatmulPlan& plan, const Device& device, const Job& job);

// Depends on nothing but its arguments, so a call gives the same bits every time.
MatmulPlan choose_plan(const Device& device, const Job& job);

// The same. Choosing takes microseconds, and a model asks for the same few plans again and again.
MatmulPlan remembered_plan(const Device& device, const Job& job);

// The plan that this thread's matmuls must use in place of the planner's, for tests and tuning.
std::optional<MatmulPlan>& forced_plan();

}  // namespace tq::cuda
