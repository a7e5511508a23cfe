#include "cuda/fpx/epilogue.cuh"
#include "cuda/fpx/kernels.cuh"
#include "cuda/fpx/ops.h"

namespace tq::cuda::fpx {
namespace {

template <class F>
void with_kernels(const WeightShape& shape, F f) {
  switch (shape.bits()) {
    case 3:
      return f(Kernels<3>());
    case 4:
      return f(Kernels<4>());
    case 5:
      return f(Kernels<5>());
    case 6:
      return f(Kernels<6>());
    case 7:
      return f(Kernels<7>());
  }
  throw std::logic_error("no FPx kernels for " + std::string(shape.format.name));
}

// In 16-bit units, whatever the type.
struct RowCopy {
  const uint16_t* source;
  uint16_t* destination;
  int64_t rows, length, padded_length;
};

__global__ void pad_rows_kernel(const RowCopy c) {
  const int64_t row = thread_item() / c.padded_length, i = thread_item() % c.padded_length;
  if (row < c.rows) c.destination[thread_item()] = i < c.length ? c.source[row * c.length + i] : 0;
}

// Scratch memory holds an aligned copy of x, then partial sums; most calls need neither.
struct Scratch {
  int64_t x_row_bytes, padded_row_bytes, x_bytes, partial_bytes;

  Scratch(const Device& device, const Linear& op, const Plan& plan) {
    x_row_bytes = int64_t{op.shape.columns} * size_of(op.dtype);
    padded_row_bytes = ceil_div(x_row_bytes, kAlignment) * kAlignment;
    const bool aligned = (reinterpret_cast<uintptr_t>(op.x) | x_row_bytes) % kAlignment == 0;
    x_bytes = aligned ? 0 : op.tokens * padded_row_bytes;
    const bool leaves_partials = plan.splits > 1 && device.level < Level::sm90;
    const int64_t sums = int64_t{op.tokens} * op.shape.row_tiles() * kTileRows;
    partial_bytes = leaves_partials ? plan.splits * sums * sizeof(float) : 0;
  }
};

}  // namespace

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed) {
  with_kernels(shape, [&](auto kernels) { kernels.pack(queue, {shape, data, packed}); });
}

void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data) {
  with_kernels(shape, [&](auto kernels) { kernels.unpack(queue, {shape, packed, data}); });
}

void dequantize(const Queue& queue, const WeightShape& shape, const uint8_t* packed,
                const float* scales, DType dtype, void* weight) {
  const Conversion conversion{shape, packed, weight, scales, Decoder::of(shape.format, DType::f16)};
  with_kernels(shape, [&](auto kernels) { kernels.dequantize(queue, conversion, dtype); });
}

Plan plan_linear(const Device& device, const Linear& op, std::optional<Plan> forced) {
  if (op.dtype == DType::bf16 && device.level < Level::sm80) {
    throw std::runtime_error(
        "x is bfloat16, which needs a GPU and a build for compute capability 8.0 or higher; "
        "on 7.5 use float16 or float32");
  }
  if (op.dtype == DType::f32) return {0, 1};
  if (!forced) return remembered_plan(device, op.shape, op.tokens);
  if (!is_possible(*forced, device, op.shape)) {
    throw std::runtime_error("the forced plan does not fit this device and weight");
  }
  return *forced;
}

int64_t scratch_bytes(const Device& device, const Linear& op, const Plan& plan) {
  const Scratch layout(device, op, plan);
  return layout.x_bytes + layout.partial_bytes;
}

void linear(const Queue& queue, const Linear& op, const Plan& plan, uint8_t* scratch) {
  if (op.tokens == 0 || op.shape.rows == 0) return;
  const Scratch layout(queue.device, op, plan);
  if (layout.x_bytes) {
    launch<pad_rows_kernel>(
        queue, grid_for_items(layout.x_bytes / 2),
        RowCopy{static_cast<const uint16_t*>(op.x), reinterpret_cast<uint16_t*>(scratch), op.tokens,
                layout.x_row_bytes / 2, layout.padded_row_bytes / 2});
  }
  const Matmul m{
      .x = layout.x_bytes ? scratch : static_cast<const uint8_t*>(op.x),
      .packed = op.packed,
      .scales = op.scales,
      .bias = op.bias,
      .y = op.y,
      .partials =
          layout.partial_bytes ? reinterpret_cast<float*>(scratch + layout.x_bytes) : nullptr,
      .x_row_bytes = layout.padded_row_bytes,
      .tokens = op.tokens,
      .rows = op.shape.rows,
      .row_tiles = op.shape.row_tiles(),
      .column_tiles = op.shape.column_tiles(),
      .splits = plan.splits,
      .decoder = Decoder::of(op.shape.format, op.dtype == DType::bf16 ? DType::bf16 : DType::f16)};
  with_kernels(op.shape, [&](auto kernels) { kernels.matmul(queue, m, op.dtype, plan.tiling); });
  if (m.partials) {
    const Grid grid = grid_for_items(int64_t{m.tokens} * m.rows);
    with_dtype(op.dtype,
               [&](auto type) { launch<add_partials_kernel<type.value>>(queue, grid, m); });
  }
}

}  // namespace tq::cuda::fpx
