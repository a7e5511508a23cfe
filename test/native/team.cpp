// A Team on real threads: with all its helpers, and with some that come late or never.
#include "cpu/team.h"

#include <stdexcept>

#include "fixtures.h"
#include "suites.h"

namespace tq::cpu::test {
namespace {

// Workers from `*pool` on start only once worker 0 has ended, as if they had no core until then.
void fork_some(void* pool, int workers, Threads::Body body, void* context) {
  const int prompt = std::min(*static_cast<int*>(pool), workers);
  std::vector<std::thread> others;
  for (int w = 1; w < prompt; ++w) others.emplace_back(body, w, w + 1, context);
  body(0, 1, context);
  for (int w = prompt; w < workers; ++w) body(w, w + 1, context);
  for (std::thread& thread : others) thread.join();
}

// Each round reads what other tasks wrote in the one before.
void check_rounds(const Threads& team) {
  constexpr int kTasks = 37, kRounds = 200;
  std::vector<int> values(kTasks), next(kTasks);
  for (int round = 0; round < kRounds; ++round, values.swap(next)) {
    next = values;
    for_each_task(team, kTasks, team.least_work * (round % 12),
                  [&](int64_t i) { next[i] += values[(i + 5) % kTasks] == round; });
  }
  require(values == std::vector<int>(kTasks, kRounds), "a task ran twice, early or never");
}

template <class Call>
bool throws(const Call& call) {
  try {
    call();
  } catch (const std::domain_error&) {
    return true;
  }
  return false;
}

void check_errors(const Threads& threads) {
  require(throws([&] { Team::run(threads, [](const Threads&) { throw std::domain_error(""); }); }),
          "the leader's error was lost");
  Team::run(threads, [](const Threads& team) {
    for (int bad = 0; bad < 20; ++bad) {
      const auto task = [&](int64_t i) { i == bad ? throw std::domain_error("") : void(); };
      require(throws([&] { for_each_task(team, 20, 1e9, task); }), "a task's error was lost");
    }
    check_rounds(team);
  });
}

void check_that_a_helper_helps(const Threads& threads) {
  Team::run(threads, [](const Threads& team) {
    std::atomic<int> arrived = 0;
    for_each_task(team, 2, 1e9, [&](int64_t) {
      for (++arrived; arrived < 2;) std::this_thread::yield();
    });
  });
}

}  // namespace

void run_team() {
  for (const int count : {1, 2, 11}) {
    for (int prompt : {1, 3, 11}) {
      begin_case("team", {count, prompt});
      const Threads threads{count, fork_some, &prompt};
      Team::run(threads, check_rounds);
      check_errors(threads);
      if (std::min(count, prompt) > 1) check_that_a_helper_helps(threads);
    }
  }
}

}  // namespace tq::cpu::test
