// A counting sort in one block. The order of an expert's slots depends on the order of threads, but
// no result does: each is its own column of the MMA.
#include "cuda/moe/routing.cuh"

#include "cuda/elements.cuh"
#include "cuda/launch.cuh"

namespace tq::cuda {
namespace {

constexpr int kThreads = 512;

struct Sorting {
  Routes routes;
  int *positions, *slots_at;
  Group* groups;
  int capacity;
};

// The sum over this lane and those before it.
__device__ int running_sum(int value) {
  const int lane = threadIdx.x % kWarpSize;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = ptx::shuffle(value, max(lane - distance, 0));
    if (lane >= distance) value += before;
  }
  return value;
}

// One warp turns each expert's count into its first position, and lists the groups.
__device__ void write_groups(const Sorting& s, int* counts) {
  const int lane = threadIdx.x, run = ceil_div(s.routes.experts, kWarpSize);
  const int first = lane * run, end = min(first + run, s.routes.experts);
  int slots = 0, groups = 0;
  for (int expert = first; expert < end; ++expert) {
    slots += counts[expert];
    groups += ceil_div(counts[expert], s.capacity);
  }
  int position = running_sum(slots) - slots, group = running_sum(groups) - groups;
  for (int expert = first; expert < end; ++expert) {
    const int count = counts[expert];
    for (int done = 0; done < count; done += s.capacity) {
      s.groups[group++] = {expert, position + done, min(s.capacity, count - done)};
    }
    counts[expert] = position;
    position += count;
  }
  for (group = ptx::shuffle(group, kWarpSize - 1) + lane; group < s.routes.group_count;
       group += kWarpSize) {
    s.groups[group] = {};
  }
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Sorting s) {
  int* counts = reinterpret_cast<int*>(ptx::shared_memory());
  for (int expert = threadIdx.x; expert < s.routes.experts; expert += kThreads) counts[expert] = 0;
  follow_earlier_kernels();
  ptx::sync_block();
  for (int slot = threadIdx.x; slot < s.routes.slots; slot += kThreads) {
    if (const int expert = s.routes.expert(slot); expert != kNoExpert)
      atomicAdd(counts + expert, 1);
  }
  ptx::sync_block();
  if (threadIdx.x < kWarpSize) write_groups(s, counts);
  ptx::sync_block();
  for (int slot = threadIdx.x; slot < s.routes.slots; slot += kThreads) {
    if (const int expert = s.routes.expert(slot); expert != kNoExpert) {
      const int position = atomicAdd(counts + expert, 1);
      s.positions[slot] = position;
      s.slots_at[position] = slot;
    }
  }
}

}  // namespace

Routes sorted(const Queue& queue, Scratch& scratch, Routes routes, int capacity) {
  // The most: every expert opens a group with one slot, and each further one takes a full one.
  const int opened = std::min(routes.experts, routes.slots);
  routes.group_count = opened + (routes.slots - opened) / capacity;
  const Sorting s{routes, scratch.take<int>(routes.slots), scratch.take<int>(routes.slots),
                  scratch.take<Group>(routes.group_count), capacity};
  launch<sort_kernel>(
      queue,
      {.blocks = 1, .threads = kThreads, .shared_bytes = 4 * routes.experts, .starts_early = true},
      s);
  routes.positions = s.positions;
  routes.slots_at = s.slots_at;
  routes.groups = s.groups;
  return routes;
}

}  // namespace tq::cuda
