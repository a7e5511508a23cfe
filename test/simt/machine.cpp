#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <utility>

namespace simt {

Settings settings;

namespace {

constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kSharedAlignment = 1024;

// ucontext starts a fiber. Later switches use _longjmp, which makes no system call.
struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf context;
  bool started = false, finished;
  const uint64_t* awaited;
  uint64_t seen;
  Thread thread;

  bool can_run() const { return !finished && (awaited == nullptr || *awaited != seen); }
};

std::deque<Fiber> fibers;  // kept from one cluster to the next
Fiber* current;
jmp_buf scheduler;
const Launch* running;
const char* fault;
std::vector<Block> blocks;
Barrier cluster;

void yield() {
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  while (true) {
    running->kernel();
    require(self().may_touch_global, "a kernel that starts early and never waits");
    require(self().copies.is_done(), "a thread that ends with a copy in flight");
    Block& block = *self().block;
    if (--block.running == 0) std::ranges::fill(block.storage, kPoison);
    current->finished = true;
    yield();
  }
}

void resume(Fiber& fiber) {
  current = &fiber;
  fiber.awaited = nullptr;
  threadIdx = fiber.thread.index;
  blockIdx = fiber.thread.block->index;
  blockDim = running->threads;
  if (_setjmp(scheduler)) return;
  if (current->started) _longjmp(current->context, 1);
  current->started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = current->stack.get();
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

[[noreturn]] void give_up(const char* reason) {
  show_memory();
  land_delayed_writes();
  fibers.clear();  // they stand in the middle of a kernel
  throw std::runtime_error(reason);
}

// Runs a warp's lanes until none can go on, and tells whether any did.
bool run_warp(int warp, std::mt19937& random) {
  bool any = false;
  for (bool progress = true; progress; any |= progress) {
    progress = false;
    const unsigned order = random();
    for (unsigned i = 0; i < kWarpSize; ++i) {
      Fiber& fiber = fibers[warp * kWarpSize + (i ^ order) % kWarpSize];
      if (!fiber.can_run()) continue;
      resume(fiber);
      if (fault) give_up(fault);
      progress = true;
    }
  }
  return any;
}

void run_cluster(unsigned first_block, std::mt19937& random) {
  const unsigned threads = running->threads.x, count = threads * running->cluster_size;
  std::vector<Warp> warps(count / kWarpSize);
  blocks.assign(running->cluster_size, {});
  cluster = {};
  for (Block& block : blocks) {
    block.index = {first_block++};
    block.storage.assign(running->shared_bytes + kSharedAlignment, kPoison);
    block.shared = block.storage.data() + -uintptr_t(block.storage.data()) % kSharedAlignment;
    block.running = threads;
  }
  if (fibers.size() < count) fibers.resize(count);
  for (unsigned i = 0; i < count; ++i) {
    fibers[i].finished = false;
    fibers[i].thread.index = {i % threads};
    fibers[i].thread.block = &blocks[i / threads];
    fibers[i].thread.warp = &warps[i / kWarpSize];
    fibers[i].thread.copies.clear();
    fibers[i].thread.wgmmas.clear();
    fibers[i].thread.collectives = 0;
    fibers[i].thread.may_touch_global = !running->starts_early;
  }

  std::vector<int> order(warps.size());
  std::iota(order.begin(), order.end(), 0);
  if (running->starts_early && settings.watches_launches) hide_memory();
  while (std::ranges::any_of(blocks, [](const Block& block) { return block.running > 0; })) {
    std::ranges::shuffle(order, random);
    if (std::ranges::none_of(order, [&](int warp) { return run_warp(warp, random); })) {
      if (!is_memory_hidden()) give_up("deadlock");
      show_memory();
      ++earlier_kernels_ended;
    }
  }
  show_memory();
  delay_unreleased_writes();
}

}  // namespace

void run(const Launch& launch) {
  running = &launch;
  fault = nullptr;
  std::mt19937 random(settings.seed);
  std::vector<unsigned> clusters(launch.blocks / launch.cluster_size);
  std::iota(clusters.begin(), clusters.end(), 0);
  std::ranges::shuffle(clusters, random);
  for (unsigned index : clusters) run_cluster(index * launch.cluster_size, random);
  land_delayed_writes();
}

Thread& self() { return current->thread; }
const Launch& current_launch() { return *running; }
Barrier& cluster_barrier() { return cluster; }

Block& cluster_block(int rank) {
  require(rank >= 0 && rank < running->cluster_size, "no such block in the cluster");
  return blocks[rank];
}

bool is_removed(Site site) {
  static std::map<std::pair<const char*, int>, std::string> names;
  std::string& name = names[{site.file, site.line}];
  if (name.empty()) {
    const std::string path = site.file;
    name = path.substr(path.rfind('/', path.rfind('/') - 1) + 1) + ":" + std::to_string(site.line);
  }
  if (self().lane() == 0) settings.sites.insert(name);
  return name == settings.removed_site;
}

void require(bool condition, const char* message) {
  if (condition) return;
  fault = message;
  yield();
}

void require_shared(const void* pointer, int bytes, int alignment) {
  const ptrdiff_t offset = static_cast<const uint8_t*>(pointer) - self().block->shared;
  require(offset >= 0 && offset + bytes <= running->shared_bytes, "outside shared memory");
  require(offset % alignment == 0, "misaligned in shared memory");
}

void wait_for_change(const uint64_t& counter) {
  current->awaited = &counter;
  current->seen = counter;
  yield();
}

void meet(Barrier& barrier, int threads) {
  if (++barrier.arrived < threads) return wait_for_change(barrier.phase);
  barrier.arrived = 0;
  ++barrier.phase;
}

bool InFlight::is_done() const {
  return open.empty() && std::ranges::all_of(committed, [](auto& group) { return group.empty(); });
}

void InFlight::commit() { committed.push_back(std::exchange(open, {})); }

void InFlight::finish_all_but(size_t groups) {
  for (; committed.size() > groups; committed.pop_front()) {
    for (const auto& work : committed.front()) work();
  }
}

}  // namespace simt
