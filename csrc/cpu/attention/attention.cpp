// Cuts attention into jobs. The rows of a KV head are the queries of all its query heads, position
// by position, so that they read it once. A job is a block of those rows and a split of the keys.
//
// A row's result depends on where the keys are split, so that follows from its sequence's shape
// alone. It does not depend on the size of blocks, which therefore can suit the thread count.
#include "cpu/attention/attention.h"

#include <atomic>
#include <cmath>
#include <vector>

#include "cpu/scratch.h"

namespace tq::cpu::attention {
namespace {

constexpr int64_t kWantedJobs = 128;  // for each sequence: two for each of 64 cores
constexpr int64_t kMinDecodeSplit = 128, kMinPrefillSplit = 512;  // keys
constexpr int64_t kJobsPerThread = 8;
constexpr int64_t kBlockFloats = 64 * 1024;  // a block's queries and sums stay in the L2 cache
constexpr int64_t kRowsPerWork = 4;  // this many rows' arithmetic takes as long as reading a key

int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// What queries [first, end) see between them.
KeyRange seen_by(const Sequence& sequence, int64_t first, int64_t end, bool causal,
                 int64_t window) {
  if (!causal) return {0, sequence.keys};
  const int64_t past_first = sequence.first_position + first + 1;
  const int64_t start = window > 0 && past_first > window ? past_first - window : 0;
  return {std::min(start, sequence.keys),
          std::clamp<int64_t>(sequence.first_position + end, 0, sequence.keys)};
}

// How one sequence is cut up.
struct SequencePlan {
  const Sequence* sequence;
  int64_t rows;  // of a KV head
  bool decodes;
  int64_t block_rows, blocks;
  KeyRange keys;
  int64_t split_keys, splits;
  int64_t first_job, first_block, first_partial;  // within its wave
};

// Sequences that run together: as many as keep the partials of their split jobs bounded.
class Wave {
 public:
  Wave(const KernelTable& kernels, const Threads& threads, const Problem& problem)
      : kernels_(kernels),
        threads_(threads),
        problem_(problem),
        group_(problem.query_heads / problem.kv_heads),
        partial_bytes_(sizeof(Partial) + round_up(problem.values.dim, kKvBlock) * sizeof(float)) {}

  bool is_full() const { return partials_ * partial_bytes_ >= kBatchBytes / 4; }

  void add(const Sequence& sequence) {
    if (sequence.queries == 0) return;
    const SequencePlan& plan = plans_.emplace_back(plan_for(sequence));
    const int64_t heads = problem_.kv_heads;
    jobs_ += heads * plan.blocks * plan.splits;
    if (plan.splits > 1) {
      split_blocks_ += heads * plan.blocks;
      partials_ += heads * plan.rows * plan.splits;
    }
    most_rows_ = std::max(most_rows_, plan.block_rows);
    work_ += static_cast<double>(heads) * (plan.keys.end - plan.keys.first + 1) *
             (problem_.keys.dim + problem_.values.dim) * ceil_div(plan.rows, kRowsPerWork);
  }

  // Jobs differ in cost, so each worker takes the next one from a common counter.
  void run() {
    const int64_t workers = std::min<int64_t>(useful_threads(threads_, work_), jobs_);
    const int64_t own_partials = most_rows_ * partial_bytes_;
    const int64_t worker_bytes =
        own_partials + kernels_.workspace_bytes(most_rows_, problem_.keys.dim, problem_.values.dim);
    uint8_t* worker_memory;
    ScratchPlan scratch;
    scratch.add(&worker_memory, workers * worker_bytes);
    scratch.add(&shared_partials_, partials_ * partial_bytes_);
    scratch.add(&splits_done_, split_blocks_ * sizeof *splits_done_);
    scratch.allocate();
    std::fill_n(splits_done_, split_blocks_, 0);

    std::atomic<int64_t> next{0};
    for_each_task(threads_, workers, work_, [&](int64_t worker) {
      uint8_t* memory = worker_memory + worker * worker_bytes;
      for (int64_t job; (job = next.fetch_add(1, std::memory_order_relaxed)) < jobs_;) {
        run_job(job, memory, memory + own_partials);
      }
    });
  }

 private:
  SequencePlan plan_for(const Sequence& sequence) const {
    SequencePlan plan{.sequence = &sequence,
                      .rows = sequence.queries * group_,
                      .keys = visible_keys(sequence, problem_.causal, problem_.window),
                      .first_job = jobs_,
                      .first_block = split_blocks_,
                      .first_partial = partials_};
    plan.decodes = plan.rows <= kernels_.decode_rows;

    const int64_t heads = problem_.kv_heads, panel = kernels_.panel_rows;
    const int64_t panels = ceil_div(plan.rows, panel);
    const int64_t keys = std::max<int64_t>(plan.keys.end - plan.keys.first, 1);
    const int64_t most_splits = keys / (plan.decodes ? kMinDecodeSplit : kMinPrefillSplit);
    const int64_t splits = std::min(ceil_div(kWantedJobs, heads * panels), most_splits);
    plan.split_keys = round_up(ceil_div(keys, std::max<int64_t>(splits, 1)), kKvBlock);
    plan.splits = ceil_div(keys, plan.split_keys);

    const int64_t rows_that_fit =
        std::min<int64_t>(kBlockFloats / (problem_.keys.dim + problem_.values.dim), kMaxJobRows);
    const int64_t to_share = panels * heads * plan.splits * problem_.sequences.size() /
                             (kJobsPerThread * threads_.count);
    const int64_t block_panels = std::max<int64_t>(std::min(rows_that_fit / panel, to_share), 1);
    plan.block_rows = std::min(block_panels * panel, plan.rows);
    plan.blocks = ceil_div(plan.rows, plan.block_rows);
    return plan;
  }

  void run_job(int64_t index, uint8_t* own_partials, uint8_t* workspace) const {
    const auto starts_later = [](int64_t job, const SequencePlan& plan) {
      return job < plan.first_job;
    };
    const SequencePlan& plan =
        std::upper_bound(plans_.begin(), plans_.end(), index, starts_later)[-1];
    const int64_t split = (index - plan.first_job) % plan.splits;
    const int64_t block = (index - plan.first_job) / plan.splits, head = block / plan.blocks;
    // The last rows come first: under a causal mask they take longest.
    const int64_t first_row = (plan.blocks - 1 - block % plan.blocks) * plan.block_rows;
    const int rows = std::min(plan.block_rows, plan.rows - first_row);
    const int64_t first_key = plan.keys.first + split * plan.split_keys;
    const KeyRange range{first_key, std::min(first_key + plan.split_keys, plan.keys.end)};

    Query queries[kMaxJobRows];
    for (int r = 0; r < rows; ++r) queries[r] = query_of(plan, head, first_row + r, range);
    const int64_t first_partial = plan.first_partial + (head * plan.rows + first_row) * plan.splits;
    uint8_t* partials =
        plan.splits > 1 ? shared_partials_ + first_partial * partial_bytes_ : own_partials;
    const Job job{.queries = queries,
                  .rows = rows,
                  .dtype = problem_.dtype,
                  .keys = cache_of(problem_.keys, head * problem_.key_head_stride, plan),
                  .values = cache_of(problem_.values, head * problem_.value_head_stride, plan),
                  .range = range,
                  .logits = problem_.logits,
                  .workspace = workspace,
                  .partials = partials + split * rows * partial_bytes_,
                  .partial_bytes = partial_bytes_};
    (plan.decodes ? kernels_.decode : kernels_.prefill)(job);

    // Whoever ends a block's last split merges them all, in their own order.
    if (plan.splits > 1 && __atomic_add_fetch(&splits_done_[plan.first_block + block], 1,
                                              __ATOMIC_ACQ_REL) < plan.splits) {
      return;
    }
    for (int r = 0; r < rows; ++r) {
      finish_row(plan, head, first_row + r, partials + r * partial_bytes_, rows * partial_bytes_);
    }
  }

  static Cache cache_of(Cache cache, int64_t offset, const SequencePlan& plan) {
    cache.data += offset;
    cache.pages = plan.sequence->pages;
    return cache;
  }

  int64_t offset_of(Strides strides, int64_t kv_head, int64_t row) const {
    return (kv_head * group_ + row % group_) * strides.head + row / group_ * strides.query;
  }

  int64_t output_row(const SequencePlan& plan, int64_t head, int64_t row) const {
    return plan.sequence->first_output + offset_of(problem_.output_strides, head, row);
  }

  Query query_of(const SequencePlan& plan, int64_t head, int64_t row, KeyRange range) const {
    const Sequence& sequence = *plan.sequence;
    const KeyRange seen =
        seen_by(sequence, row / group_, row / group_ + 1, problem_.causal, problem_.window);
    return {sequence.query + offset_of(problem_.query_strides, head, row),
            sequence.mask ? sequence.mask + offset_of(problem_.mask_strides, head, row) : nullptr,
            {std::max(seen.first, range.first), std::min(seen.end, range.end)},
            problem_.logit_offsets ? problem_.logit_offsets[output_row(plan, head, row)] : 0};
  }

  void finish_row(const SequencePlan& plan, int64_t head, int64_t row, const uint8_t* partials,
                  int64_t stride) const {
    const int64_t out = output_row(plan, head, row);
    const int dim = problem_.values.dim;
    problem_.logsumexp[out] = kernels_.merge(
        {.partials = partials,
         .stride = stride,
         .count = plan.splits,
         .sink = problem_.sinks ? problem_.sinks[head * group_ + row % group_] : -INFINITY,
         .dim = dim,
         .dtype = problem_.dtype,
         .output = problem_.output + out * dim * size_of(problem_.dtype)});
  }

  const KernelTable& kernels_;
  const Threads& threads_;
  const Problem& problem_;
  const int64_t group_, partial_bytes_;
  std::vector<SequencePlan> plans_;
  int64_t jobs_ = 0, split_blocks_ = 0, partials_ = 0, most_rows_ = 0;
  double work_ = 0;
  uint8_t* shared_partials_ = nullptr;
  int32_t* splits_done_ = nullptr;
};

}  // namespace

KeyRange visible_keys(const Sequence& sequence, bool causal, int64_t window) {
  if (sequence.queries == 0) return {0, 0};
  return seen_by(sequence, 0, sequence.queries, causal, window);
}

void attend(const KernelTable& kernels, const Threads& threads, const Problem& problem) {
  if (problem.query_heads == 0) return;
  for (auto next = problem.sequences.begin(); next != problem.sequences.end();) {
    Wave wave(kernels, threads, problem);
    while (next != problem.sequences.end() && !wave.is_full()) wave.add(*next++);
    wave.run();
  }
}

}  // namespace tq::cpu::attention
