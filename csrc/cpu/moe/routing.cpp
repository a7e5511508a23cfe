#include "cpu/moe/routing.h"

namespace tq::cpu {

Routing::Routing(std::span<const int32_t> expert_ids, int64_t capacity) {
  std::vector<uint64_t> keys;  // expert, then slot
  keys.reserve(expert_ids.size());
  for (size_t slot = 0; slot < expert_ids.size(); ++slot) {
    if (expert_ids[slot] != kNoExpert) keys.push_back(uint64_t(expert_ids[slot]) << 32 | slot);
  }
  std::ranges::sort(keys);
  slots_.assign(keys.begin(), keys.end());

  for (auto begin = keys.begin(); begin != keys.end();) {
    const auto end = std::upper_bound(begin, keys.end(), *begin | UINT32_MAX);
    const int64_t count = end - begin, parts = ceil_div(count, kMaxSpanTokens);
    for (int64_t part = 0; part < parts; ++part) {
      const int32_t taken = count * (part + 1) / parts - count * part / parts;
      groups_.push_back({.expert = static_cast<int32_t>(*begin >> 32), .count = taken});
    }
    begin = end;
  }

  auto slot = slots_.begin();
  for (auto group = groups_.begin(); group != groups_.end();) {
    const auto first_group = group;
    int32_t held = 0;
    for (; group != groups_.end() && held + group->count <= capacity; ++group) {
      group->first = held;
      held += group->count;
    }
    windows_.push_back({{slot, slot + held}, {first_group, group}});
    slot += held;
  }
}

int64_t window_capacity(int64_t slots, int64_t slot_bytes) {
  constexpr int64_t kWindowBytes = 8 << 20;  // what one step writes, the next finds in cache
  const int64_t fitting = kWindowBytes / std::max<int64_t>(slot_bytes, 1);
  return std::min(slots, std::max<int64_t>(fitting, kMaxSpanTokens));
}

}  // namespace tq::cpu
