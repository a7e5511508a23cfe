// Which matrix of a stack each row of x meets.
//
// A slot is one choice of one token: slot = token * top_k + choice. Its position is its row in the
// operand and in the sums of a matmul. A group is a run of positions with one expert, and is what
// a block multiplies. A plain linear layer has no ids: its slots are its tokens, and need no
// groups.
#pragma once

#include "common/indices.h"
#include "cuda/ptx.cuh"

namespace tq::cuda {

inline constexpr int kNoExpert = -1;

struct Group {
  int expert;
  int first;
  int count;  // 0 for a group that is not needed
};

struct Routes {
  int slots;
  Indices ids;  // (slots,)
  int experts = 1;
  int group_count = 0;
  // From moe/routing.cu. Without them each slot is a group, at the position of its own number.
  const int* positions = nullptr;
  const int* slots_at = nullptr;  // the inverse of positions
  const Group* groups = nullptr;

  constexpr int groups_or_one() const { return ids ? group_count : 1; }

  __device__ int expert(int slot) const {
    if (!ids) return 0;
    const int64_t id = ids(slot);
    TQ_DEVICE_ASSERT(id >= kNoExpert && id < experts, "expert_ids must name experts, or be -1");
    return id;
  }

  // For a slot that has an expert.
  __device__ int position(int slot) const { return positions ? positions[slot] : slot; }
  __device__ int slot(int position) const { return slots_at ? slots_at[position] : position; }

  // A wrong id gives an empty group, and is reported by the kernel that reads the sums.
  __device__ Group group(int index) const {
    if (groups) return groups[index];
    const int64_t id = ids(index);
    return {int(id), index, id >= 0 && id < experts};
  }
};

}  // namespace tq::cuda
