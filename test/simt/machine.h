// Runs a GPU grid on one CPU thread, with a fiber for each GPU thread.
//
// The schedule is as unkind as the programming model allows. Warps run in a seeded order, each
// until it must wait for another, so they drift far apart. Shared memory is poison until written,
// and again when its block ends. An asynchronous copy poisons its destination when it starts, and
// lands only when it is waited for. So a missing barrier or wait gives a wrong result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "cuda/device.h"

namespace simt {

using tq::cuda::kWarpSize;

inline constexpr uint8_t kPoison = 0xff;  // NaN in every float type

struct Index {
  unsigned x;
};

struct Barrier {
  int arrived = 0;
  uint64_t phase = 0;
};

// Work that has been started, in committed groups, and is done when waited for.
struct InFlight {
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> committed;

  bool is_done() const;
  void commit();
  void clear() { open.clear(), committed.clear(); }
  void finish_all_but(size_t groups);
};

// An mbarrier.
struct PhaseBarrier {
  int arrivals, missing_arrivals, missing_bytes = 0;
  bool fenced = false;
  uint64_t phase = 0, events = 0;
  std::vector<std::function<void()>> copies;
};

struct Block {
  Index index;
  std::vector<uint8_t> storage;
  uint8_t* shared;
  // What wgmma sees of it: the copy engine's writes, and the threads' as of the last fence.
  std::vector<uint8_t> fenced;
  Barrier barrier;
  std::map<const void*, PhaseBarrier> phase_barriers;
  int running;
};

struct Warp {
  Barrier barrier;
  // What lanes show each other in a collective. Two in turn need only one barrier for each.
  uint64_t boards[2][kWarpSize][3];
  std::vector<float> products[2];  // of an MMA, by the last lane to arrive: (16, columns)
};

struct Thread {
  Index index;
  Block* block;
  Warp* warp;
  InFlight copies, wgmmas;
  int collectives = 0;
  bool wgmma_fenced = false;
  bool may_touch_global;

  int lane() const { return index.x % kWarpSize; }
};

struct Launch {
  unsigned blocks;
  Index threads;
  int shared_bytes, cluster_size;
  bool starts_early;
  std::function<void()> kernel;
};

// A barrier, wait or fence in the kernels' source.
struct Site {
  const char* file;
  int line;
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

struct Settings {
  tq::cuda::Device device;
  unsigned seed;
  std::string removed_site;     // "folder/file:line", to be run as if it were not there
  std::set<std::string> sites;  // all that were reached
  int64_t scratch_budget;
  bool watches_launches = false;
  std::string launches;  // a word for each, while they are watched
};
extern Settings settings;

inline void note_launch(const char* kind) {
  if (settings.watches_launches) settings.launches.append(kind).append(" ");
}

// Poisoned memory that ends at a guard page. It lasts until simt_free_all.
void* allocate(int64_t bytes);

// While launches are watched, a kernel that starts early runs as far as it can with the call's
// tensors hidden, as if the kernel ahead were still writing them. To touch one is a fault.
void hide_memory();
void show_memory();
bool is_memory_hidden();
inline uint64_t earlier_kernels_ended;

// While a site is removed, what a block writes after its last release is seen by no other block.
void mark_release();
void delay_unreleased_writes();
void land_delayed_writes();

// Throws std::runtime_error on a fault or a deadlock.
void run(const Launch& launch);

// ---- For code inside a kernel

inline Index threadIdx, blockIdx, blockDim;
Thread& self();
const Launch& current_launch();
Block& cluster_block(int rank);
Barrier& cluster_barrier();

bool is_removed(Site site);
void require(bool condition, const char* fault);
void require_shared(const void* pointer, int bytes, int alignment);
void wait_for_change(const uint64_t& counter);
void meet(Barrier& barrier, int threads);

}  // namespace simt
