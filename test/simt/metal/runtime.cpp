#include "runtime.h"

#include <array>
#include <cstring>
#include <stdexcept>

#include "machine.h"

using namespace simt;

namespace {

int removed_barrier;

// Apple does not publish this map. It is the Morton order that metal-flash-attention describes,
// written out here so as to share nothing with csrc/mps/fragment.h.
constexpr int kLaneOfPair[8][4] = {{0, 1, 8, 9},     {2, 3, 10, 11},   {4, 5, 12, 13},
                                   {6, 7, 14, 15},   {16, 17, 24, 25}, {18, 19, 26, 27},
                                   {20, 21, 28, 29}, {22, 23, 30, 31}};

struct Board {
  alignas(kSlotBytes) uint8_t slots[kWarpSize * kSlotBytes];
  int line;
};

// Two in turn need only one barrier for each exchange.
Board boards[1024 / kWarpSize][2];

}  // namespace

int simt_lane() { return self().lane(); }
void* simt_threadgroup_memory() { return self().block->shared; }
void simt_require(bool condition, const char* fault) { require(condition, fault); }

void simt_barrier(int line) {
  if (line != removed_barrier) meet(self().block->barrier, blockDim.x);
}

const void* simt_exchange(const void* own, int bytes, int line) {
  Thread& thread = self();
  Board& board = boards[thread.index.x / kWarpSize][thread.collectives++ % 2];
  if (thread.warp->barrier.arrived == 0) board.line = line;
  require(board.line == line, "the lanes of a simdgroup are in different simdgroup functions");
  std::memcpy(board.slots + thread.lane() * bytes, own, bytes);
  meet(thread.warp->barrier, kWarpSize);
  return board.slots;
}

void simt_multiply_accumulate(float* d, const float* a, const float* b, const float* c) {
  struct Operands {
    float a[2], b[2];
  };
  static const auto places = [] {
    std::array<int, kWarpSize> found;
    for (int i = 0; i < kWarpSize; ++i) found[kLaneOfPair[i / 4][i % 4]] = i;
    return found;
  }();
  const Operands own{{a[0], a[1]}, {b[0], b[1]}};
  const auto* all = static_cast<const Operands*>(simt_exchange(&own, sizeof own, 0));
  const int row = places[simt_lane()] / 4, pair = places[simt_lane()] % 4;
  float sums[] = {c[0], c[1]};
  for (int k = 0; k < 8; ++k) {
    const float left = all[kLaneOfPair[row][k / 2]].a[k % 2];
    for (int i = 0; i < 2; ++i) sums[i] += left * all[kLaneOfPair[k][pair]].b[i];
  }
  std::memcpy(d, sums, sizeof sums);
}

const char* simt_dispatch(SimtBody* body, void** buffers, const unsigned* groups, unsigned threads,
                          unsigned seed, int removed_line) {
  settings.seed = seed;
  removed_barrier = removed_line;
  Launch launch{};
  launch.blocks = groups[0] * groups[1] * groups[2];
  launch.threads.x = threads;
  launch.shared_bytes = kThreadgroupBytes;
  launch.cluster_size = 1;
  launch.kernel = [=] {
    const unsigned i = blockIdx.x;
    const unsigned group[] = {i % groups[0], i / groups[0] % groups[1], i / groups[0] / groups[1]};
    body(buffers, group, threadIdx.x);
  };
  static std::string fault;
  try {
    run(launch);
    fault.clear();
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  return fault.c_str();
}

// What clang's -fsanitize-minimal-runtime calls.
#define SIMT_FAULT(check, text)                                                       \
  extern "C" [[gnu::visibility("default")]] void __ubsan_handle_##check##_minimal() { \
    require(false, text);                                                             \
  }
SIMT_FAULT(type_mismatch, "a misaligned access")
SIMT_FAULT(out_of_bounds, "an index outside its array")
SIMT_FAULT(shift_out_of_bounds, "a shift by too many bits")
SIMT_FAULT(divrem_overflow, "a division by zero")
SIMT_FAULT(add_overflow, "a signed overflow")
SIMT_FAULT(sub_overflow, "a signed overflow")
SIMT_FAULT(mul_overflow, "a signed overflow")
SIMT_FAULT(negate_overflow, "a signed overflow")
