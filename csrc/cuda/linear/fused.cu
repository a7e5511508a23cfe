// A few tokens take the decode kernel. More take a kernel for the norm, one for each weight, and
// one for the gating and the residual.
#include "cuda/layer/ops.h"
#include "cuda/linear/chunks.cuh"
#include "cuda/linear/decode/product.cuh"
#include "cuda/linear/gating.cuh"
#include "cuda/linear/product.cuh"

namespace tq::cuda {
namespace {

struct Finishing {
  const void* products;  // (tokens, columns), or twice as many columns if gated
  bool is_gated;
  Gating gating;
  Residual residual;
  void* y;  // (tokens, columns)
  DType dtype;
  int columns;
  int blocks;  // for each token

  __device__ float operator()(float first, float up, float earlier) const {
    return fmaf(residual.scale, is_gated ? gated(gating, first, up) : first, earlier);
  }
};

constexpr int kFinishThreads = 256;

// A thread takes eight values of the 16-bit type T or, for f32, one of any type.
template <DType T>
__global__ void __launch_bounds__(kFinishThreads)
    finish_kernel(const __grid_constant__ Finishing f) {
  follow_earlier_kernels();
  const int64_t token = blockIdx.x / f.blocks;
  const int column =
      (blockIdx.x % f.blocks * kFinishThreads + threadIdx.x) * (T == DType::f32 ? 1 : 8);
  if (column >= f.columns) return;
  const int64_t index = token * f.columns + column,
                first = f.is_gated ? index + token * f.columns : index, up = first + f.columns;
  if constexpr (T == DType::f32) {
    const auto at = [&](const void* data, int64_t i) { return load_float(data, f.dtype, i); };
    store_float(f.y, f.dtype, index,
                f(at(f.products, first), f.is_gated ? at(f.products, up) : 0,
                  f.residual.data ? at(f.residual.data, index) : 0));
  } else {
    Eight values = load_eight<T>(f.products, first);
    const Eight ups = f.is_gated ? load_eight<T>(f.products, up) : Eight{};
    const Eight earlier = f.residual.data ? load_eight<T>(f.residual.data, index) : Eight{};
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = f(values.at[i], ups.at[i], earlier.at[i]);
    store_eight<T>(f.y, index, values);
  }
}

void finish(const Queue& queue, Finishing f, int tokens) {
  const bool in_chunks =
      f.dtype != DType::f32 && are_chunks(2 * int64_t{f.columns}, f.y, f.residual.data);
  f.blocks = ceil_div(f.columns, kFinishThreads * (in_chunks ? 8 : 1));
  const Grid grid{int64_t{tokens} * f.blocks, kFinishThreads, 0, 1, true};
  if (!in_chunks) return launch<finish_kernel<DType::f32>>(queue, grid, f);
  if (f.dtype == DType::f16) return launch<finish_kernel<DType::f16>>(queue, grid, f);
  launch<finish_kernel<DType::bf16>>(queue, grid, f);
}

bool is_for_decode_kernel(const FusedLinear& op) {
  return op.tokens <= decode::kMaxTokens && !forced_plan() &&
         decode::can_read(op.x, op.columns(), op.dtype, op.norm.weight) &&
         (!op.gating || op.count == 2 || decode::can_halve(op.projections[0].weight.shape));
}

void run_decode_kernel(const Queue& queue, const FusedLinear& op) {
  decode::Product p{.part_count = op.count,
                    .routes = {op.tokens},
                    .tokens = op.tokens,
                    .x = op.x,
                    .columns = op.columns(),
                    .norm = op.norm,
                    .is_gated = op.gating.has_value(),
                    .gating = op.gating.value_or(Gating{}),
                    .residual = op.residual,
                    .y = op.y,
                    .y_dtype = op.dtype,
                    .y_columns = op.y_columns()};
  for (int i = 0; i < op.count; ++i)
    p.parts[i] = decode::part_of(op.projections[i].weight, op.projections[i].bias, 0, op.dtype);
  if (op.gating && op.count == 1) p.halve(op.dtype);
  decode::multiply(queue, p, op.dtype);
}

// Tokens from `first` on, with scratch that is not released meanwhile.
void run_in_steps(const Queue& queue, Scratch& scratch, const FusedLinear& op, int64_t first,
                  int tokens) {
  const auto rows_of = [&](int columns) {
    return scratch.take<uint8_t>(int64_t{tokens} * columns * size_of(op.dtype));
  };
  const void* x = row_at(op.x, first, op.columns(), op.dtype);
  if (op.norm.weight) {
    void* normed = rows_of(op.columns());
    layer::add_norm(queue, {.x = x,
                            .dtype = op.dtype,
                            .tokens = tokens,
                            .size = op.columns(),
                            .norm = {op.norm.weight, op.norm.eps, op.norm.offset},
                            .normed = normed});
    x = normed;
  }
  void* y = row_at(op.y, first, op.y_columns(), op.dtype);
  void* products = op.needs_finish() ? rows_of(op.rows()) : y;
  for (int i = 0, row = 0; i < op.count; row += op.projections[i++].weight.shape.rows) {
    multiply_into(queue, scratch, op.projections[i], x, tokens, op.dtype, op.int8,
                  row_at(products, row, 1, op.dtype), op.rows());
  }
  if (!op.needs_finish()) return;
  Residual residual = op.residual;
  if (residual.data) residual.data = row_at(residual.data, first, op.y_columns(), op.dtype);
  finish(queue,
         {products, op.gating.has_value(), op.gating.value_or(Gating{}), residual, y, op.dtype,
          op.y_columns()},
         tokens);
}

// Of one token, in run_in_steps.
int64_t scratch_bytes(const Device& device, const FusedLinear& op) {
  int64_t bytes = size_of(op.dtype) * (int64_t{op.norm.weight ? op.columns() : 0} +
                                       (op.needs_finish() ? op.rows() : 0));
  for (int i = 0; i < op.count; ++i) {
    const WeightShape& shape = op.projections[i].weight.shape;
    const OperandKind kind = operand_kind(device, shape.format, op.dtype, op.int8);
    if (kind.is_scaled)
      bytes += kind.terms * (int64_t{2} * shape.columns + int64_t{4} * shape.rows);
  }
  return bytes;
}

}  // namespace

void fused_linear(const Queue& queue, Scratch& scratch, const FusedLinear& op) {
  check_dtype(queue.device, op.dtype);
  if (op.tokens == 0 || op.rows() == 0) return;
  // With nothing to fuse, several tokens take the planner's kernel, which is one launch too.
  const bool fuses = op.count > 1 || op.norm.weight || op.needs_finish();
  if ((fuses || op.tokens == 1) && is_for_decode_kernel(op)) return run_decode_kernel(queue, op);
  for_each_window(
      scratch, op.tokens, scratch_bytes(queue.device, op),
      [&](int64_t first, int tokens) { run_in_steps(queue, scratch, op, first, tokens); });
}

}  // namespace tq::cuda
