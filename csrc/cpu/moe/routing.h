// Groups a batch's tokens by expert, and shares the resulting products among threads.
//
// A slot is one choice of one token: slot = token * top_k + choice. Sorted by expert, the slots
// that have one are cut into groups, each of one expert, and consecutive groups form windows.
// Scratch is needed for one window only, and an expert sees all its tokens at once however small
// that is.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "cpu/linear/multiplier.h"

namespace tq::cpu {

inline constexpr int32_t kNoExpert = -1;

struct Group {
  int32_t expert;
  int32_t first;  // in its window
  int32_t count;  // at most kMaxSpanTokens
};

struct Window {
  std::span<const int32_t> slots;
  std::span<const Group> groups;
};

class Routing {
 public:
  // No window has more than `capacity` slots, which is at least the largest group's.
  Routing(std::span<const int32_t> expert_ids, int64_t capacity);
  Routing(const Routing&) = delete;

  const std::vector<Window>& windows() const { return windows_; }

  // What a Routing holds for each slot, at most.
  static constexpr int kSlotBytes = sizeof(uint64_t) + sizeof(int32_t) + sizeof(Group);

 private:
  std::vector<int32_t> slots_;
  std::vector<Group> groups_;
  std::vector<Window> windows_;
};

// The capacity for windows of `slots` slots in all, each needing `slot_bytes` of scratch.
int64_t window_capacity(int64_t slots, int64_t slot_bytes);

// Calls task(expert, span, row, rows) to cover `rows` rows for each of the window's groups. A busy
// expert's tasks get fewer rows than an idle one's, so that all cost about the same.
template <class Task>
void for_each_product(const Threads& threads, const Multiplier& multiplier, const Window& window,
                      int64_t rows, const Task& task) {
  constexpr int kTasksPerThread = 32;
  if (rows == 0) return;
  double work = 0;
  for (const Group& group : window.groups) work += multiplier.work(rows, group.count);
  const int workers = useful_threads(threads, work);
  const double task_work = work / (kTasksPerThread * workers);
  const int64_t share = rows * std::ssize(window.groups) / workers;

  struct Cut {
    int64_t first_task;
    int64_t task_rows;
  };
  std::vector<Cut> cuts;
  cuts.reserve(window.groups.size());
  int64_t tasks = 0;
  for (const Group& group : window.groups) {
    const int grain = multiplier.row_grain(group.count, share);
    const int64_t grains = task_work / std::max(1.0, multiplier.work(grain, group.count));
    cuts.push_back({tasks, std::max<int64_t>(grains, 1) * grain});
    tasks += ceil_div(rows, cuts.back().task_rows);
  }

  for_each_task(threads, tasks, work, [&](int64_t i) {
    const auto cut = std::ranges::upper_bound(cuts, i, {}, &Cut::first_task) - 1;
    const Group& group = window.groups[cut - cuts.begin()];
    const int64_t row = (i - cut->first_task) * cut->task_rows;
    task(group.expert, Span{group.first, group.count, multiplier.decodes(group.count)}, row,
         std::min(cut->task_rows, rows - row));
  });
}

}  // namespace tq::cpu
