// Asynchronous copies: cp.async, and the tensor copy engine with its mbarriers.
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

void land_box(uint8_t* shared, const CUtensorMap& map, uint64_t first_row, uint64_t first_word) {
  for (uint32_t i = 0; i < map.box_rows * map.box_words; ++i) {
    const uint64_t row = first_row + i / map.box_words, word = first_word + i % map.box_words;
    uint32_t value = 0;
    if (row < map.rows && word < map.row_words) {
      std::memcpy(&value, map.data + row * map.row_stride + 4 * word, 4);
    }
    uintptr_t address = reinterpret_cast<uintptr_t>(shared) + 4 * i;
    if (map.swizzled) address ^= address >> 3 & 0x70;
    *reinterpret_cast<uint32_t*>(address) = value;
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
  for (auto& [address, barrier] : self().block->phase_barriers) barrier.fenced = true;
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

void copy_box(void* shared, const CUtensorMap* map, int row, int word, uint64_t* address) {
  PhaseBarrier& barrier = find(address);
  require(barrier.fenced, "an mbarrier that the copy engine cannot see yet");
  const int bytes = map->box_rows * map->box_words * 4;
  start_copy(shared, bytes, 128);
  barrier.copies.push_back([=, map = *map, &barrier] {
    land_box(static_cast<uint8_t*>(shared), map, row, word);
    count(barrier, 0, bytes);
  });
  ++barrier.events;
}

}  // namespace tq::cuda::ptx
