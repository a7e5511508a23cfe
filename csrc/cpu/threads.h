// Shares independent tasks among the caller's threads. There is no pool here: the bindings lend
// torch's. No task's result depends on who runs it, so results are the same at any thread count.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tq::cpu {

// Work is counted in weights streamed from memory. This many take a few microseconds, which is
// what waking a thread costs.
inline constexpr double kWorkPerThread = 1 << 16;

struct Threads {
  using Body = void (*)(int64_t first_worker, int64_t end_worker, void* context);

  int count;
  // Covers workers [0, workers) with calls of `body`, concurrently if it can, and waits for them.
  void (*fork)(void* pool, int workers, Body body, void* context);
  void* pool = nullptr;
  double least_work = kWorkPerThread;  // that is worth a thread

  // The same, with call(first_worker, end_worker).
  template <class Call>
  void run(int workers, Call call) const {
    const Body body = [](int64_t first, int64_t end, void* context) {
      (*static_cast<Call*>(context))(first, end);
    };
    fork(pool, workers, body, &call);
  }
};

inline int useful_threads(const Threads& threads, double work) {
  return static_cast<int>(std::clamp<double>(work / threads.least_work, 1, threads.count));
}

// Calls task(i) for each i in [0, count); `work` is the cost of them all. Each worker walks its own
// range in order, which keeps its reads sequential, and then helps a few neighbours with theirs.
template <class Task>
void for_each_task(const Threads& threads, int64_t count, double work, const Task& task) {
  constexpr int kMaxWorkers = 256, kRangesVisited = 4;
  const int workers = std::min<int64_t>({useful_threads(threads, work), count, kMaxWorkers});
  if (workers <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }

  struct alignas(64) Range {
    int64_t next;
    int64_t end;
  } ranges[kMaxWorkers];
  for (int w = 0; w < workers; ++w) ranges[w] = {count * w / workers, count * (w + 1) / workers};

  auto run = [&](int64_t worker) {
    for (int visit = 0; visit < std::min(workers, kRangesVisited); ++visit) {
      Range& range = ranges[(worker + visit) % workers];
      for (int64_t i; (i = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED)) < range.end;) {
        task(i);
      }
    }
  };
  threads.run(workers, [&](int64_t first, int64_t end) {
    for (int64_t worker = first; worker < end; ++worker) run(worker);
  });
}

}  // namespace tq::cpu
