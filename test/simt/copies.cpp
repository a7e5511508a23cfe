// Asynchronous copies: cp.async, and the tensor copy engine with its mbarriers.
#include <array>
#include <cstring>

#include "cuda/ptx.cuh"

using namespace simt;

void simt::wait_for_copies(int pending, Site site) {
  if (!is_removed(site)) self().copies.finish_all_but(pending);
}

namespace tq::cuda::ptx {
namespace {

void start_copy(void* shared, int bytes, int alignment) {
  require(self().may_touch_global, "a read before the earlier kernel has ended");
  require_shared(shared, bytes, alignment);
  std::memset(shared, kPoison, bytes);
}

PhaseBarrier& find(const uint64_t* address) {
  const auto found = self().block->phase_barriers.find(address);
  require(found != self().block->phase_barriers.end(), "an mbarrier that was not initialized");
  require(*address == 0, "an mbarrier that was overwritten");
  return found->second;
}

void count(PhaseBarrier& barrier, int arrivals, int bytes) {
  barrier.missing_arrivals -= arrivals;
  barrier.missing_bytes -= bytes;
  ++barrier.events;
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.missing_arrivals = barrier.arrivals;
  ++barrier.phase;
}

void land_box(Block& block, uint8_t* shared, const CUtensorMap& map, std::array<uint32_t, 4> at) {
  const bool has_matrix = at[2] < map.sizes[2] && at[3] < map.sizes[3];
  for (uint32_t i = 0; i < map.box_rows * map.box_units; ++i) {
    const uint64_t unit = at[0] + i % map.box_units, row = at[1] + i / map.box_units;
    uint64_t value = 0;
    if (has_matrix && row < map.sizes[1] && unit < map.sizes[0]) {
      const uint8_t* matrix = map.data + at[2] * map.strides[1] + at[3] * map.strides[2];
      std::memcpy(&value, matrix + row * map.strides[0] + 8 * unit, 8);
    }
    size_t offset = shared - block.shared + 8 * i;
    if (map.swizzled) offset ^= offset >> 3 & 0x70;
    for (uint8_t* view : {block.shared, block.fenced.data()}) std::memcpy(view + offset, &value, 8);
  }
}

}  // namespace

void prefetch_to_l2(const void* global, int bytes) {
  require((reinterpret_cast<uintptr_t>(global) | bytes) % 16 == 0, "a misaligned prefetch");
  if (is_memory_hidden()) return;
  static_cast<void>(char(static_cast<const volatile char*>(global)[bytes - 1]));  // must be mapped
}

void copy_first_bytes_async(void* shared, const void* global, int bytes) {
  require(reinterpret_cast<uintptr_t>(global) % 16 == 0, "a misaligned cp.async");
  start_copy(shared, 16, 16);
  require(bytes >= 0 && bytes <= 16, "a cp.async of more than its size");
  const auto land = [=] {
    std::copy_n(static_cast<const char*>(global), bytes,
                static_cast<char*>(std::memset(shared, 0, 16)));
  };
  level() >= Level::sm80 ? self().copies.open.push_back(land) : land();
}

void commit_copies() { self().copies.commit(); }

void init_barrier(uint64_t* barrier, int arrivals) {
  require_level(Level::sm90a);
  require_shared(barrier, 8, 8);
  *barrier = 0;
  self().block->phase_barriers[barrier] = {arrivals, arrivals};
}

void fence_for_async_units(Site site) {
  if (is_removed(site)) return;
  Block& block = *self().block;
  for (auto& [address, barrier] : block.phase_barriers) barrier.fenced = true;
  block.fenced.assign(block.shared, block.shared + current_launch().shared_bytes);
}

void arrive(uint64_t* barrier) { count(find(barrier), 1, 0); }
void arrive_expecting(uint64_t* barrier, int bytes) { count(find(barrier), 1, -bytes); }

void wait_for_phase(uint64_t* address, int parity, Site site) {
  if (is_removed(site)) return;
  PhaseBarrier& barrier = find(address);
  while (int(barrier.phase % 2) == parity) {
    if (barrier.copies.empty()) {
      wait_for_change(barrier.events);
    } else {
      barrier.copies.back()();
      barrier.copies.pop_back();
    }
  }
}

void copy_box(void* shared, const CUtensorMap* map, uint64_t* address, int unit, int row,
              int matrix, int stack) {
  PhaseBarrier& barrier = find(address);
  Block& block = *self().block;
  require(barrier.fenced, "an mbarrier that the copy engine cannot see yet");
  require(unit % 2 == 0, "a box that begins within a chunk");
  const int bytes = map->box_rows * map->box_units * 8;
  start_copy(shared, bytes, 128);
  uint8_t* target = static_cast<uint8_t*>(shared);
  std::memset(block.fenced.data() + (target - block.shared), kPoison, bytes);
  const std::array<uint32_t, 4> corner{uint32_t(unit), uint32_t(row), uint32_t(matrix),
                                       uint32_t(stack)};
  barrier.copies.push_back([=, map = *map, &barrier, &block] {
    land_box(block, target, map, corner);
    count(barrier, 0, bytes);
  });
  ++barrier.events;
}

}  // namespace tq::cuda::ptx
