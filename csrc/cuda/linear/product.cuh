// A matmul with a step before and after: rows become its operand, and its sums become results.
//
// The tensor cores take 16-bit operands. An FP32 row is scaled by a power of two to the top of
// FP16's range, and cut into two FP16 terms, the rounded value and what rounding lost. They go
// through the kernel as two tokens, and keep 22 bits.
#pragma once

#include "cuda/linear/matmul.cuh"
#include "cuda/linear/ops.h"
#include "cuda/linear/scaling.cuh"

namespace tq::cuda {

struct OperandKind {
  DType dtype;
  int terms = 1;
  bool is_scaled = false;

  bool operator==(const OperandKind&) const = default;
};

// Throws if the device cannot multiply it.
void check_dtype(const Device& device, DType dtype);

// For rows of `dtype`. If `is_wide`, they are FP32 results on their way to an output of `dtype`.
OperandKind operand_kind(const Device& device, const Format& format, DType dtype, bool int8,
                         bool is_wide = false);

// (positions / sharing * terms, row_bytes)
struct Operand {
  OperandKind kind;
  uint8_t* data;
  int64_t row_bytes;
  int columns;
  int sharing = 1;
  float* factors = nullptr;  // (positions,), if scaled: what undoes it
};

// What a matmul has left in FP32, with all that is still to be applied to it.
struct Sums {
  const float* partials;  // (parts, positions, terms, stride)
  const float* factors;   // of the operand, or null
  const float* scales;    // (experts, rows), or null
  const void* bias;       // (experts, bias_stride), or null
  DType bias_dtype;
  int64_t part_stride;
  int parts, terms, stride, rows, bias_stride;

  __device__ float at(int position, int expert, int row) const {
    const float* first = partials + int64_t{position} * terms * stride + row;
    float sum = 0;
    for (int part = 0; part < parts; ++part, first += part_stride) {
      sum += terms == 1 ? first[0] : first[0] + first[stride];
    }
    if (scales) sum *= scales[int64_t{expert} * rows + row];
    if (factors) sum *= factors[position];
    return bias ? sum + load_float(bias, bias_dtype, int64_t{expert} * bias_stride + row) : sum;
  }
};

struct Bias {
  const void* data;  // or null
  DType dtype;
  int stride;  // from one expert's to the next
};

// x: (slots / sharing, columns). Gives x itself if the kernels can read it as it lies.
Operand operand_of(const Queue& queue, Scratch& scratch, const OperandKind& kind,
                   const Routes& routes, const void* x, DType dtype, int columns, int sharing);

// For `groups` groups of `tokens` positions each.
MatmulPlan plan_product(const Device& device, const WeightShape& shape, const OperandKind& kind,
                        int tokens, int groups = 1);
// The most positions in a group.
int group_capacity(const MatmulPlan& plan, const OperandKind& kind);

Sums multiply(const Queue& queue, Scratch& scratch, const Weight& weight, const Operand& x,
              const Routes& routes, const MatmulPlan& plan, const Bias& bias);

// y: (slots, y_stride); zeros for a slot with no expert.
void write_sums(const Queue& queue, const Sums& sums, const Routes& routes, void* y, int y_stride,
                DType dtype);

// y = rows weight^T + bias, by the planner's kernel. y: (tokens, y_stride).
void multiply_into(const Queue& queue, Scratch& scratch, const Projection& projection,
                   const void* rows, int tokens, DType dtype, bool int8, void* y, int y_stride);

// Calls f(first, count) over tokens that each need `bytes` of scratch, as many at a time as fit.
template <class F>
void for_each_window(Scratch& scratch, int64_t tokens, int64_t bytes, F f) {
  const int64_t most = std::max<int64_t>(scratch.budget() / std::max<int64_t>(bytes, 16), 1);
  const int64_t size = ceil_div(tokens, std::max<int64_t>(ceil_div(tokens, most), 1));
  for (int64_t first = 0; first < tokens; first += size) {
    f(first, int(std::min(size, tokens - first)));
    scratch.release();
  }
}

// ---- Writing an operand from any source of rows

inline constexpr int kOperandThreads = 256;

// source(slot, position, expert, column) gives a float.
template <class Source>
struct OperandWriting {
  Source source;
  Operand operand;
  Routes routes;
  int blocks;  // for each slot; 1 if scaled
};

// The largest of the block's values.
__device__ inline float block_maximum(float value) {
  float* shared = reinterpret_cast<float*>(ptx::shared_memory());
  value = lane_maximum<kWarpSize>(value);
  if (threadIdx.x % kWarpSize == 0) shared[threadIdx.x / kWarpSize] = value;
  ptx::sync_block();
  for (int warp = 0; warp < kOperandThreads / kWarpSize; ++warp) value = fmaxf(value, shared[warp]);
  return value;
}

template <class Source>
__global__ void __launch_bounds__(kOperandThreads)
    operand_kernel(const __grid_constant__ OperandWriting<Source> w) {
  follow_earlier_kernels();
  const Operand& out = w.operand;
  const int slot = blockIdx.x / w.blocks, expert = w.routes.expert(slot);
  if (expert == kNoExpert) return;
  const int position = w.routes.position(slot);
  const int first = blockIdx.x % w.blocks * kOperandThreads + threadIdx.x,
            step = w.blocks * kOperandThreads;

  float scale = 1;
  if (out.kind.is_scaled) {
    float largest = 0;
#pragma unroll 4
    for (int i = first; i < out.columns; i += step)
      largest = fmaxf(largest, fabsf(w.source(slot, position, expert, i)));
    const Fp16Scaling scaling(block_maximum(largest));
    scale = scaling.scale;
    if (threadIdx.x == 0) out.factors[position] = scaling.inverse;
  }
  uint8_t* row = out.data + int64_t{position} * out.kind.terms * out.row_bytes;
  const int padded = out.row_bytes / size_of(out.kind.dtype);
#pragma unroll 4
  for (int i = first; i < padded; i += step) {
    const float value = i < out.columns ? w.source(slot, position, expert, i) * scale : 0;
    store_float(row, out.kind.dtype, i, value);
    if (out.kind.terms == 1) continue;
    store_float(row + out.row_bytes, DType::f16, i,
                value - to_float<DType::f16>(from_float<DType::f16>(value)));
  }
}

template <class Source>
Operand write_operand(const Queue& queue, Scratch& scratch, const OperandKind& kind,
                      const Routes& routes, const Source& source, int columns) {
  const int64_t row_bytes = round_up(int64_t{columns} * size_of(kind.dtype), kAlignment);
  Operand operand{kind, scratch.take<uint8_t>(routes.slots * row_bytes * kind.terms), row_bytes,
                  columns};
  if (kind.is_scaled) operand.factors = scratch.take<float>(routes.slots);
  const int blocks = kind.is_scaled ? 1 : std::max(ceil_div(columns, 4 * kOperandThreads), 1);
  const Grid grid{.blocks = int64_t{routes.slots} * blocks,
                  .threads = kOperandThreads,
                  .shared_bytes = kOperandThreads / kWarpSize * 4,
                  .starts_early = true};
  launch<operand_kernel<Source>>(queue, grid,
                                 OperandWriting<Source>{source, operand, routes, blocks});
  return operand;
}

}  // namespace tq::cuda
