#include "cuda/linear/product.cuh"

#include "cuda/linear/kernels.h"
#include "cuda/linear/matmul.cuh"

namespace tq::cuda {
namespace {

// What a matmul has left of one part.
struct Partials {
  Part part;
  const float* data;  // (count, positions, stride)
  int count, stride;
};

struct Finishing {
  Partials first, up;
  const float* factors;
  Routes routes;
  Results results;
  int rows;

  __device__ float result(const Partials& p, int position, int expert, int row) const {
    float sum = 0;
    for (int64_t i = 0; i < p.count; ++i)
      sum += p.data[(i * routes.slots + position) * p.stride + row];
    const float2 terms = p.part.scale_and_bias(expert, row, results.dtype);
    return fmaf(sum * terms.x, factors ? factors[position] : 1, terms.y);
  }
};

__global__ void finish_kernel(const __grid_constant__ Finishing f) {
  follow_earlier_kernels();
  const int64_t slot = thread_item() / f.rows, row = thread_item() % f.rows;
  const int expert = slot < f.routes.slots ? f.routes.expert(slot) : kNoExpert;
  if (expert == kNoExpert) return;
  const int64_t position = f.routes.position(slot);
  f.results.store((f.results.by_position ? position : slot) * f.results.y_stride + row,
                  f.result(f.first, position, expert, row),
                  f.results.is_gated ? f.result(f.up, position, expert, row) : 0);
}

// Of one part, or of each half of the only one.
int result_rows(const TiledProduct& p) {
  return p.is_backward ? p.columns : p.first.rows >> (p.results.is_gated && !p.second);
}

bool takes_fours(const TiledProduct& p) {
  const Results& r = p.results;
  const uintptr_t starts = reinterpret_cast<uintptr_t>(r.y) | uintptr_t(r.residual.data);
  return (result_rows(p) | r.y_stride | starts / size_of(r.y_dtype)) % 4 == 0;
}

// Whether the kernels' own epilogue can take these results.
bool fits_epilogue(const TiledProduct& p) {
  const Results& r = p.results;
  if (r.residual.data && (r.dtype == DType::f32 || !takes_fours(p))) return false;
  return !r.is_gated || (p.second ? p.second->format == p.first.format : p.first.can_halve());
}

// All but where the sums go.
Matmul matmul_of(const Device& device, const TiledProduct& p, const Part& part, const Operand& x,
                 const Routes& routes, const MatmulPlan& plan) {
  const int rows = p.is_backward ? p.columns : part.rows;
  return {.parts = {part, part},
          .strip_tiles = ceil_div(p.columns, kTileColumns),
          .x = x.data,
          .factors = x.factors,
          .x_row_bytes = x.row_bytes,
          .x_rows = routes.slots / x.sharing * x.kind.terms,
          .sharing = x.sharing,
          .routes = routes,
          .rows = rows,
          .row_tiles = ceil_div(rows, kTileRows),
          .steps = ceil_div(p.is_backward ? part.rows : p.columns, kTileColumns),
          .splits = plan.splits,
          .clustered = plan.splits > 1 && device.level >= Level::sm90,
          .results = {.dtype = p.results.dtype}};
}

void run(const Queue& queue, const Matmul& m, const Operand& x, const MatmulPlan& plan) {
  kernels_of(format_of(m.parts[0].format)).matmul(queue, m, x.kind.dtype, plan.tiling);
}

void multiply_through_memory(const Queue& queue, Scratch& scratch, const TiledProduct& p,
                             const Operand& x, const Routes& routes, const MatmulPlan& plan) {
  const auto partials_of = [&](const Part& part) {
    Matmul m = matmul_of(queue.device, p, part, x, routes, plan);
    const int count = m.clustered ? 1 : m.splits, stride = m.row_tiles * kTileRows;
    m.partials = scratch.take<float>(int64_t{count} * routes.slots * stride);
    run(queue, m, x, plan);
    return Partials{part, m.partials, count, stride};
  };
  Finishing f{partials_of(p.first), {}, x.factors, routes, p.results, result_rows(p)};
  if (p.second) {
    f.up = partials_of(*p.second);
  } else if (p.results.is_gated) {
    f.up = f.first;
    f.up.part = f.first.part.halve(p.results.dtype);
    f.up.data += f.rows;
  }
  launch<finish_kernel>(queue, early_grid_for_items(int64_t{routes.slots} * f.rows), f);
}

}  // namespace

Part Part::of(const Weight& weight, const void* bias, int bias_stride, DType dtype) {
  const WeightShape& shape = weight.shape;
  kernels_of(shape.format);  // throws for a format that has none
  return {.packed = weight.packed,
          .scales = weight.scales,
          .bias = bias,
          .strip_bytes = shape.strip_bytes(),
          .matrix_bytes = shape.row_tiles() * shape.strip_bytes(),
          .scale_stride = shape.rows,
          .bias_stride = bias_stride,
          .rows = shape.rows,
          .format = shape.format.id,
          .bytes = tile_bytes(shape.format),
          .decoder = fpx::Decoder::of(shape.format, dtype)};
}

MatmulPlan TiledProduct::plan(const Device& device, const OperandKind& kind, int positions,
                              int groups) const {
  const Part& other = second.value_or(first);
  const Job job{
      .use = is_backward       ? Use::backward
             : kind.terms == 2 ? Use::exact
                               : Use::forward,
      .range = std::min(range_of(format_of(first.format)), range_of(format_of(other.format))),
      .bytes = {std::max(first.bytes.body, other.bytes.body),
                std::max(first.bytes.header, other.bytes.header)},
      .sums = is_backward ? columns : int64_t{first.rows} << bool(second),
      .depth = is_backward ? first.rows : columns,
      .tokens = positions * kind.terms,
      .groups = groups};
  const std::optional<MatmulPlan>& forced = forced_plan();
  if (!forced) return remembered_plan(device, job);
  if (!is_possible(*forced, device, job)) {
    throw std::runtime_error("the forced plan does not fit this device and weight");
  }
  return *forced;
}

int64_t TiledProduct::scratch_bytes() const {
  return fits_epilogue(*this) ? 0 : int64_t{4} * kTileRows * first.strips() << bool(second);
}

void multiply(const Queue& queue, Scratch& scratch, TiledProduct p, const Operand& x,
              const Routes& routes, const MatmulPlan& plan) {
  if (routes.slots == 0 || routes.experts == 0 || result_rows(p) == 0) return;
  if (p.is_backward) p.first.scales = nullptr;  // x has them
  if (!fits_epilogue(p) || (plan.splits > 1 && queue.device.level < Level::sm90))
    return multiply_through_memory(queue, scratch, p, x, routes, plan);
  if (p.results.is_gated && !p.second) p.second = p.first.halve(p.results.dtype);
  Matmul m = matmul_of(queue.device, p, p.first, x, routes, plan);
  m.parts[1] = p.second.value_or(p.first);
  m.results = p.results;
  m.y_takes_fours = takes_fours(p);
  run(queue, m, x, plan);
}

}  // namespace tq::cuda
