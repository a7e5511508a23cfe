// What emulator.py calls. It takes the place of device.cu.
#include <utility>

#include "cuda/hooks.h"
#include "machine.h"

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

TQ_EXPORT const char* simt_watch_launches(int watches) {
  simt::settings.watches_launches = watches;
  return "";
}

// Those since the last call.
TQ_EXPORT const char* simt_launches() {
  return answer([](std::ostream& out) { out << std::exchange(simt::settings.launches, {}); });
}

}  // namespace tq::cuda
