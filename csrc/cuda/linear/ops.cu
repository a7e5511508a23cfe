#include "cuda/linear/kernels.h"
#include "cuda/linear/product.cuh"
#include "cuda/linear/rows_kernel.cuh"

namespace tq::cuda {
namespace {

struct PlainRows {
  const void* x;
  DType dtype;
  int columns, sharing;

  __device__ float operator()(int slot, int, int, int column) const {
    return load_float(x, dtype, int64_t{slot / sharing} * columns + column);
  }
};

struct SumWriting {
  Sums sums;
  Routes routes;
  void* y;
  int y_stride;
  DType dtype;
};

// A second kernel needs no counters to keep between calls, so it is safe on any number of streams
// and in graphs.
__global__ void write_sums_kernel(const __grid_constant__ SumWriting w) {
  follow_earlier_kernels();
  const int64_t slot = thread_item() / w.sums.rows, row = thread_item() % w.sums.rows;
  if (slot >= w.routes.slots) return;
  const int expert = w.routes.expert(slot);
  store_float(w.y, w.dtype, slot * w.y_stride + row,
              expert == kNoExpert ? 0 : w.sums.at(w.routes.position(slot), expert, row));
}

bool is_clustered(const Device& device, const MatmulPlan& plan) {
  return plan.splits > 1 && device.level >= Level::sm90;
}

// All but where the results go.
Matmul matmul_of(const Device& device, const Weight& weight, const Operand& x, const Routes& routes,
                 const MatmulPlan& plan) {
  return {.x = x.data,
          .packed = weight.packed,
          .x_row_bytes = x.row_bytes,
          .strip_bytes = weight.shape.strip_bytes(),
          .x_rows = routes.slots / x.sharing * x.kind.terms,
          .tokens = routes.slots * x.kind.terms,
          .rows = weight.shape.rows,
          .row_tiles = weight.shape.row_tiles(),
          .column_tiles = weight.shape.column_tiles(),
          .splits = plan.splits,
          .clustered = is_clustered(device, plan),
          .decoder = fpx::Decoder::of(weight.shape.format, x.kind.dtype),
          .routes = routes,
          .terms = x.kind.terms,
          .sharing = x.sharing};
}

}  // namespace

Kernels kernels_of(const Format& format) {
  switch (format.id) {
#define TQ_GGML(name)  \
  case FormatId::name: \
    return ggml_kernels<Described<FormatId::name>::kBlock>(format.id);
#define TQ_FPX(name, e, m) \
  case FormatId::name:     \
    return fpx_kernels<1 + e + m>();
    TQ_CUDA_FORMATS(TQ_GGML)
    TQ_FPX_FORMATS(TQ_FPX)
#undef TQ_GGML
#undef TQ_FPX
    default:
      throw std::runtime_error(
          std::string(format.name) +
          " has no kernels for cuda; torchqkern.info() lists the devices of each format");
  }
}

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed) {
  kernels_of(shape.format).pack(queue, shape, data, packed);
}

void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data) {
  kernels_of(shape.format).unpack(queue, shape, packed, data);
}

void decode_rows(const Queue& queue, const Weight& weight, const Indices& ids, int64_t count,
                 DType dtype, void* out) {
  const Format& format = weight.shape.format;
  kernels_of(format).decode_rows(
      queue, {weight, ids, count, out, dtype, fpx::Decoder::of(format, DType::f16)});
}

void check_dtype(const Device& device, DType dtype) {
  if (dtype == DType::bf16 && device.level < Level::sm80) {
    throw std::runtime_error(
        "x is bfloat16, which needs a GPU and a build for compute capability 8.0 or higher; "
        "on 7.5 use float16 or float32");
  }
}

OperandKind operand_kind(const Device& device, const Format& format, DType dtype, bool int8,
                         bool is_wide) {
  check_dtype(device, dtype);
  if (dtype != DType::f32) return {dtype, 1, dtype == DType::f16 && is_wide};
  // An FPx sum stays in the tensor cores for all of K, and they add with less than FP32's care.
  if (format.is_fpx() && !int8) return {DType::f32};
  return {DType::f16, int8 ? 1 : 2, true};
}

Operand operand_of(const Queue& queue, Scratch& scratch, const OperandKind& kind,
                   const Routes& routes, const void* x, DType dtype, int columns, int sharing) {
  const int64_t row_bytes = int64_t{columns} * size_of(dtype);
  const bool is_aligned = (reinterpret_cast<uintptr_t>(x) | row_bytes) % kAlignment == 0;
  if (kind == OperandKind{dtype} && is_aligned && !routes.positions) {
    return {kind, static_cast<uint8_t*>(const_cast<void*>(x)), row_bytes, columns, sharing};
  }
  return write_operand(queue, scratch, kind, routes, PlainRows{x, dtype, columns, sharing},
                       columns);
}

MatmulPlan plan_product(const Device& device, const WeightShape& shape, const OperandKind& kind,
                        int tokens, int groups) {
  if (kind.dtype == DType::f32) return {0, 1};
  const std::optional<MatmulPlan>& forced = forced_plan();
  if (!forced) return remembered_plan(device, shape, tokens * kind.terms, groups);
  if (!is_possible(*forced, device, shape)) {
    throw std::runtime_error("the forced plan does not fit this device and weight");
  }
  return *forced;
}

int group_capacity(const MatmulPlan& plan, const OperandKind& kind) {
  return kind.dtype == DType::f32 ? kFp32Tokens : kTilings[plan.tiling].tokens / kind.terms;
}

Sums multiply(const Queue& queue, Scratch& scratch, const Weight& weight, const Operand& x,
              const Routes& routes, const MatmulPlan& plan, const Bias& bias) {
  Matmul m = matmul_of(queue.device, weight, x, routes, plan);
  const int parts = m.clustered ? 1 : m.splits, stride = m.row_tiles * kTileRows;
  const int64_t part_stride = int64_t{m.tokens} * stride;
  m.partials = scratch.take<float>(parts * part_stride);
  if (part_stride > 0 && weight.shape.matrices > 0) {
    kernels_of(weight.shape.format).matmul(queue, m, x.kind.dtype, plan.tiling);
  }
  return {m.partials, x.factors, weight.scales, bias.data, bias.dtype, part_stride,
          parts,      m.terms,   stride,        m.rows,    bias.stride};
}

void write_sums(const Queue& queue, const Sums& sums, const Routes& routes, void* y, int y_stride,
                DType dtype) {
  launch<write_sums_kernel>(queue, early_grid_for_items(int64_t{routes.slots} * sums.rows),
                            SumWriting{sums, routes, y, y_stride, dtype});
}

void multiply_into(const Queue& queue, Scratch& scratch, const Projection& projection,
                   const void* rows, int tokens, DType dtype, bool int8, void* y, int y_stride) {
  const auto& [weight, bias] = projection;
  if (weight.shape.rows == 0) return;
  const OperandKind kind = operand_kind(queue.device, weight.shape.format, dtype, int8);
  const Routes routes{tokens};
  const MatmulPlan plan = plan_product(queue.device, weight.shape, kind, tokens);
  const Operand x = operand_of(queue, scratch, kind, routes, rows, dtype, weight.shape.columns, 1);
  if (kind.is_scaled || (plan.splits > 1 && !is_clustered(queue.device, plan))) {
    const Sums sums = multiply(queue, scratch, weight, x, routes, plan, {bias, dtype});
    return write_sums(queue, sums, routes, y, y_stride, dtype);
  }
  Matmul m = matmul_of(queue.device, weight, x, routes, plan);
  m.scales = weight.scales, m.bias = bias, m.y = y, m.y_stride = y_stride;
  m.y_takes_fours = (m.rows | y_stride | reinterpret_cast<uintptr_t>(y) / 2) % 4 == 0;
  kernels_of(weight.shape.format).matmul(queue, m, kind.dtype, plan.tiling);
}

}  // namespace tq::cuda
