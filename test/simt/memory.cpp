// The GPU's memory, and what a block cannot count on seeing of it.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

#include "cuda/hooks.h"
#include "machine.h"

namespace simt {
namespace {

// Each ends at a guard page.
using Region = std::span<char>;
std::vector<Region> allocations, inputs;

// What the last call left in each of its allocations, while the next is to start with that.
std::optional<std::vector<std::vector<char>>> leftovers;

bool hidden = false;
struct sigaction usual_handler;

std::vector<std::vector<char>> at_release;    // a copy of each allocation
std::vector<std::pair<char*, char>> delayed;  // bytes that land when the kernel ends

Region pages_of(Region region) {
  const size_t before = reinterpret_cast<uintptr_t>(region.data()) % getpagesize();
  return {region.data() - before, region.size() + before};
}

std::vector<std::vector<char>> contents() {
  std::vector<std::vector<char>> copies;
  for (const Region region : allocations) copies.emplace_back(region.begin(), region.end());
  return copies;
}

void protect(int access) {
  for (const auto* regions : {&allocations, &inputs}) {
    for (const Region region : *regions)
      mprotect(pages_of(region).data(), pages_of(region).size(), access);
  }
}

}  // namespace

void* allocate(int64_t bytes) {
  const int64_t page = getpagesize(), size = tq::cuda::round_up(bytes, page);
  auto* start = static_cast<char*>(
      mmap(nullptr, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (start == MAP_FAILED || mprotect(start + size, page, PROT_NONE)) throw std::bad_alloc();
  const size_t index = allocations.size();
  const Region region = allocations.emplace_back(start + size - bytes, bytes);
  if (leftovers && index < leftovers->size() && (*leftovers)[index].size() == region.size())
    return std::memcpy(region.data(), (*leftovers)[index].data(), bytes);
  return std::memset(region.data(), kPoison, bytes);
}

bool is_memory_hidden() { return hidden; }

void hide_memory() {
  struct sigaction action{};
  action.sa_handler = [](int) { require(false, "memory touched before the earlier kernel ended"); };
  action.sa_flags = SA_NODEFER;  // since it does not return
  sigaction(SIGSEGV, &action, &usual_handler);
  protect(PROT_NONE);
  hidden = true;
}

void show_memory() {
  if (!std::exchange(hidden, false)) return;
  protect(PROT_READ | PROT_WRITE);
  sigaction(SIGSEGV, &usual_handler, nullptr);
}

void mark_release() {
  if (!settings.removed_site.empty()) at_release = contents();  // too slow for every test
}

void delay_unreleased_writes() {
  for (size_t i = 0; i < at_release.size(); ++i) {
    for (size_t at = 0; at < at_release[i].size(); ++at) {
      char& byte = allocations[i][at];
      if (byte != at_release[i][at])
        delayed.push_back({&byte, std::exchange(byte, at_release[i][at])});
    }
  }
  at_release.clear();
}

void land_delayed_writes() {
  for (const auto& [place, byte] : std::exchange(delayed, {})) *place = byte;
  at_release.clear();
}

// Memory that hide_memory hides as well, until simt_free_all. Its pages hold nothing else.
TQ_EXPORT const char* simt_add_input(char* start, int bytes) {
  inputs.emplace_back(start, bytes);
  return "";
}

// Whether memory starts as the call before left it, as that of torch's allocator does.
TQ_EXPORT const char* simt_reuse_memory(int reuses) {
  reuses ? void(leftovers.emplace()) : leftovers.reset();
  return "";
}

TQ_EXPORT const char* simt_free_all() {
  if (leftovers) leftovers = contents();
  for (const Region region : allocations)
    munmap(pages_of(region).data(), pages_of(region).size() + getpagesize());
  allocations.clear(), inputs.clear();
  return "";
}

}  // namespace simt
