#include "cuda/linear/operand.cuh"

#include "cuda/chunks.cuh"
#include "cuda/launch.cuh"
#include "cuda/scaling.cuh"

namespace tq::cuda {
namespace {

constexpr int kThreads = 256;

struct Writing {
  Rows rows;
  Operand operand;
  Routes routes;
  // Each column is multiplied by the scale of that row of a weight, and by the inverse of its
  // range.
  const float* scales = nullptr;
  const uint8_t* ranges = nullptr;
  int64_t strip_bytes = 0;

  __device__ float at(int slot, int64_t expert, int column) const {
    float value =
        load_float(rows.data, rows.dtype, int64_t{slot / rows.sharing} * rows.columns + column);
    if (scales) value *= scales[expert * rows.columns + column];
    if (!ranges) return value;
    const int64_t strip = expert * ceil_div(rows.columns, kTileRows) + column / kTileRows;
    return value * Fp16Scaling{ranges[strip * strip_bytes + column % kTileRows]}.inverse();
  }

  bool is_a_copy() const {
    return !scales && !ranges && !operand.kind.is_scaled &&
           are_chunks(2 * int64_t{rows.columns}, rows.data);
  }
};

// The largest of the block's values.
__device__ float block_maximum(float value) {
  float* shared = reinterpret_cast<float*>(ptx::shared_memory());
  value = lane_maximum<kWarpSize>(value);
  if (threadIdx.x % kWarpSize == 0) shared[threadIdx.x / kWarpSize] = value;
  ptx::sync_block();
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) value = fmaxf(value, shared[warp]);
  return value;
}

__device__ void copy_row(const Writing& w, int slot, uint8_t* row) {
  const int chunks = w.rows.columns / 8;
  const uint4* source =
      static_cast<const uint4*>(w.rows.data) + int64_t{slot / w.rows.sharing} * chunks;
#pragma unroll 4
  for (int i = threadIdx.x; i < chunks; i += kThreads) reinterpret_cast<uint4*>(row)[i] = source[i];
}

// A block for each slot.
template <bool IsACopy>
__global__ void __launch_bounds__(kThreads, 4) operand_kernel(const __grid_constant__ Writing w) {
  follow_earlier_kernels();
  const Operand& out = w.operand;
  const int slot = blockIdx.x, expert = w.routes.expert(slot), columns = w.rows.columns;
  if (expert == kNoExpert) return;
  const int position = w.routes.position(slot);
  uint8_t* row = out.data + int64_t{position} * out.kind.terms * out.row_bytes;
  if (IsACopy) return copy_row(w, slot, row);

  float scale = 1;
  if (out.kind.is_scaled) {
    float largest = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < columns; i += kThreads)
      largest = fmaxf(largest, fabsf(w.at(slot, expert, i)));
    const Fp16Scaling scaling = Fp16Scaling::of(block_maximum(largest));
    scale = scaling.scale();
    if (threadIdx.x == 0) out.factors[position] = scaling.inverse();
  }
#pragma unroll 4
  for (int i = threadIdx.x; i < out.row_bytes / 2; i += kThreads) {
    const float value = i < columns ? w.at(slot, expert, i) * scale : 0;
    store_float(row, out.kind.dtype, i, value);
    if (out.kind.terms == 1) continue;
    store_float(row + out.row_bytes, DType::f16, i,
                value - to_float<DType::f16>(from_float<DType::f16>(value)));
  }
}

// `w.operand` has its kind alone.
Operand write(const Queue& queue, Scratch& scratch, Writing w) {
  Operand& out = w.operand;
  out.row_bytes = round_up(2 * int64_t{w.rows.columns}, kAlignment);
  if (w.is_a_copy() && !w.routes.positions) {
    return {out.kind, static_cast<uint8_t*>(const_cast<void*>(w.rows.data)), out.row_bytes,
            w.rows.sharing};
  }
  out.data = scratch.take<uint8_t>(w.routes.slots * out.row_bytes * out.kind.terms);
  if (out.kind.is_scaled) out.factors = scratch.take<float>(w.routes.slots);
  const Grid grid{.blocks = w.routes.slots,
                  .threads = kThreads,
                  .shared_bytes = kThreads / kWarpSize * 4,
                  .starts_early = true};
  (w.is_a_copy() ? launch<operand_kernel<true>, Writing>
                 : launch<operand_kernel<false>, Writing>)(queue, grid, w);
  return out;
}

}  // namespace

OperandKind OperandKind::of(const Device& device, DType dtype, bool int8) {
  if (dtype == DType::bf16 && device.level < Level::sm80) {
    throw std::runtime_error(
        "x is bfloat16, which needs a GPU and a build for compute capability 8.0 or higher; "
        "on 7.5 use float16 or float32");
  }
  if (dtype != DType::f32) return {dtype};
  return {DType::f16, int8 ? 1 : 2, true};
}

Operand operand_of(const Queue& queue, Scratch& scratch, const OperandKind& kind,
                   const Routes& routes, const Rows& rows) {
  return write(queue, scratch, {rows, {kind}, routes});
}

Operand backward_operand_of(const Queue& queue, Scratch& scratch, const OperandKind& kind,
                            const Routes& routes, const Rows& rows, const Weight& weight) {
  Writing w{rows, {{kind.dtype, 1, kind.dtype == DType::f16}}, routes, weight.scales};
  if (!weight.shape.format.is_fpx() && kind.dtype == DType::f16) {
    w.ranges = weight.packed + tile_bytes(weight.shape.format).tail_at(weight.shape.column_tiles());
    w.strip_bytes = weight.shape.strip_bytes();
  }
  return write(queue, scratch, w);
}

}  // namespace tq::cuda
