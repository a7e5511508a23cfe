// Holds the caller's threads in one parallel region, for work that forks hundreds of times.
//
// The calling thread leads: it runs the work as ever, and a fork posts a share to each helper. A
// share that no helper has taken by the time the leader is free is the leader's. So a helper that
// has lost its core, on a busy machine or among more threads than cores, holds nobody up.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "cpu/threads.h"

namespace tq::cpu {

class Team {
 public:
  // Calls lead(the team's threads). `threads` must run worker 0 on the calling thread, and not
  // after another that it runs there.
  template <class Lead>
  static void run(const Threads& threads, const Lead& lead) {
    if (threads.count == 1) return lead(threads);
    Team team(threads.count);
    std::exception_ptr error;
    threads.run(threads.count, [&](int64_t first, int64_t) {
      if (first > 0) return team.help(first);
      error = caught([&] { lead(Threads{threads.count, fork, &team, kWorkPerHelper}); });
      team.dismiss();
    });
    if (error) std::rethrow_exception(error);
  }

 private:
  // A helper is awake already, so it is worth a far smaller share than a thread of a new region.
  static constexpr double kWorkPerHelper = kWorkPerThread / 8;

  enum class State { idle, posted, taken, dismissed };

  struct alignas(128) Desk {
    std::atomic<State> state{State::idle};
    Threads::Body body;
    void* context;
    std::exception_ptr error;

    bool take(State next) {
      State expected = State::posted;
      return state.load(std::memory_order_relaxed) == expected &&
             state.compare_exchange_strong(expected, next, std::memory_order_acquire);
    }
  };

  // Spins for about as long as the leader takes between two forks, and then offers its core.
  class Wait {
   public:
    void operator()() {
      if (++spins_ > kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }

   private:
    static constexpr int64_t kSpins = 1 << 10;
    int64_t spins_ = 0;
  };

  explicit Team(int count) : count_(count), desks_(new Desk[count]) {}

  template <class Call>
  static std::exception_ptr caught(const Call& call) {
    try {
      call();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  static void work(Desk& desk, int64_t worker) {
    desk.error = caught([&] { desk.body(worker, worker + 1, desk.context); });
  }

  static void fork(void* pool, int workers, Threads::Body body, void* context) {
    Desk* const desks = static_cast<Team*>(pool)->desks_.get();
    for (int w = 0; w < workers; ++w) {
      desks[w].body = body, desks[w].context = context;
      desks[w].state.store(State::posted, std::memory_order_release);
    }
    for (int w = 0; w < workers; ++w) {
      if (desks[w].take(State::idle)) work(desks[w], w);
    }
    std::exception_ptr error;
    for (int w = 0; w < workers; ++w) {
      for (Wait wait; desks[w].state.load(std::memory_order_acquire) != State::idle;) wait();
      if (desks[w].error) error = desks[w].error;
    }
    if (error) std::rethrow_exception(error);
  }

  void help(int64_t worker) {
    Desk& desk = desks_[worker];
    for (Wait wait; desk.state.load(std::memory_order_relaxed) != State::dismissed; wait()) {
      if (!desk.take(State::taken)) continue;
      work(desk, worker);
      desk.state.store(State::idle, std::memory_order_release);
      wait = {};
    }
  }

  void dismiss() {
    for (int w = 0; w < count_; ++w) desks_[w].state.store(State::dismissed);
  }

  const int count_;
  const std::unique_ptr<Desk[]> desks_;
};

}  // namespace tq::cpu
