// What emulator.py calls. It takes the place of device.cu, and of the GPU's memory.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "cuda/hooks.h"
#include "machine.h"

namespace {
std::vector<std::pair<void*, size_t>> mappings;
}

void* simt::allocate(int64_t bytes) {
  const int64_t page = getpagesize(), size = tq::cuda::round_up(bytes, page);
  auto* start = static_cast<char*>(
      mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (start == MAP_FAILED || mprotect(start + size, page, PROT_NONE)) throw std::bad_alloc();
  mappings.emplace_back(start, size + page);
  return std::memset(start + size - bytes, kPoison, bytes);
}

namespace tq::cuda {

const Device& use_device(int) { return simt::settings.device; }

TQ_EXPORT const char* simt_configure(int index, int level, int multiprocessors, int shared_bytes,
                                     int memory_rate, unsigned seed, const char* removed_site,
                                     int scratch_budget) {
  Device device{index, Level(level), multiprocessors, shared_bytes, float(memory_rate), {}};
  for (int size = 1; size <= kMaxClusterSize && device.level >= Level::sm90; ++size) {
    device.clusters[size] = multiprocessors / size;
  }
  simt::settings = {device, seed, removed_site, {}, scratch_budget};
  return "";
}

TQ_EXPORT const char* simt_sites() {
  return answer([](std::ostream& out) {
    for (const std::string& site : simt::settings.sites) out << site << '\n';
  });
}

TQ_EXPORT const char* simt_free_all() {
  for (const auto& [start, bytes] : mappings) munmap(start, bytes);
  mappings.clear();
  return "";
}

}  // namespace tq::cuda
