// The decode kernel's shared memory: its Notes, then the sums, then x.
//
// Finding a block's work takes hundreds of dependent instructions, which is much of the time that a
// small weight takes. So it is done once, while the kernel ahead still runs, and noted here.
#pragma once

#include "cuda/linear/decode/product.cuh"

namespace tq::cuda::decode {

// The steps of one strip that one warp takes, counted within a panel.
struct alignas(16) Run {
  const uint8_t* strip;
  int first, end;
  TileBytes bytes;
  FormatId format;
  int sums;  // which of them it writes
  fpx::Decoder decoder;
  // A stretch is the runs of a warp that lie one after another in memory.
  int bytes_to_follow;  // in the stretch, after this run's
  bool begins_stretch;
};

// Where a run lies in one panel. In the last, it may have no tiles.
struct RunTiles {
  const uint8_t *bodies, *headers;
  int count;

  __device__ RunTiles(const Product& p, const Run& run, int panel) {
    const int start = panel * p.plan.panel_steps, first = (start + run.first) * kStepTiles;
    bodies = run.strip + run.bytes.body_at(first);
    headers = run.strip + run.bytes.header_at(first, p.column_tiles());
    count = max(min((start + run.end) * kStepTiles, p.column_tiles()) - first, 0);
  }
};

struct alignas(16) StripNote {
  int first_sums, last_sums;
  int y_column, rows;
};

struct alignas(128) Notes {
  Run runs[kWarps][kMostStrips / kWarps + 1];
  StripNote strips[kMostStrips];
  uint4 zeros;
  // What outlasts the main loops, which need all of a thread's registers.
  struct {
    Group group;
    int runs, units;
    float x_scale;
  } warps[kWarps];
  float2 scale_and_bias[kMostStrips][kTileRows];
  float statistics[kWarps];   // of x
  float factors[kMaxTokens];  // which undo the scaling of a wide x
};

// What one warp has added up of one strip: (tokens, kTileRows). Warps take strips in order, so
// warp + strip tells them apart.
constexpr int sums_offset(const Product& p, int sums) {
  return sizeof(Notes) + sums * p.tokens * kTileRows * sizeof(float);
}
constexpr int x_offset(const Product& p) { return sums_offset(p, kWarps + p.plan.most_strips); }
// The padding puts the same chunk of eight tokens in different banks.
constexpr int x_row_bytes(const Product& p) { return p.plan.panel_steps * kStepXBytes + 16; }
constexpr int shared_bytes(const Product& p) { return x_offset(p) + p.tokens * x_row_bytes(p); }

__device__ inline Notes& notes() { return *reinterpret_cast<Notes*>(ptx::shared_memory()); }

__device__ inline float* sums_of(const Product& p, int sums, int token) {
  return reinterpret_cast<float*>(ptx::shared_memory() + sums_offset(p, sums)) + token * kTileRows;
}

__device__ inline uint8_t* staged_x(const Product& p, int token) {
  return ptx::shared_memory() + x_offset(p) + token * x_row_bytes(p);
}

// Hidden from the compiler, which would work out all that follows from it ahead of the main loops,
// for every format, and spill it.
__device__ inline unsigned thread_index() {
  uint32_t index = threadIdx.x;
  ptx::pin(index);
  return index;
}

__device__ inline unsigned warp_index() { return thread_index() / kWarpSize; }
__device__ inline unsigned lane_index() { return thread_index() % kWarpSize; }

}  // namespace tq::cuda::decode
