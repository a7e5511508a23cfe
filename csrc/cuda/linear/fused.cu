// A few tokens take the decode kernel. More take a kernel for the norm, and then a tiled one for
// each weight, or for gate and up together.
#include <vector>

#include "cuda/layer/ops.h"
#include "cuda/linear/decode/product.cuh"
#include "cuda/linear/product.cuh"

namespace tq::cuda {
namespace {

Part part_of(const FusedLinear& op, int index, const OperandKind& kind) {
  return Part::of(op.projections[index].weight, op.projections[index].bias, 0, kind.dtype);
}

Results results_of(const FusedLinear& op) {
  return {.dtype = op.dtype,
          .is_gated = op.gating.has_value(),
          .gating = op.gating.value_or(Gating{}),
          .residual = op.residual,
          .y = op.y,
          .y_dtype = op.dtype,
          .y_stride = op.y_columns()};
}

// Moves y and the residual on by so many values.
void skip(Results& results, int64_t values) {
  results.y = row_at(results.y, values, 1, results.dtype);
  const void*& residual = results.residual.data;
  if (residual) residual = row_at(residual, values, 1, results.dtype);
}

decode::Product decode_product(const FusedLinear& op, const OperandKind& kind) {
  decode::Product p{.part_count = op.count,
                    .routes = {op.tokens},
                    .tokens = op.tokens,
                    .x = {op.x, op.dtype, op.columns()},
                    .norm = op.norm,
                    .results = results_of(op)};
  for (int i = 0; i < op.count; ++i) p.parts[i] = part_of(op, i, kind);
  return p;
}

std::vector<TiledProduct> tiled_products(const FusedLinear& op, const OperandKind& kind) {
  std::vector<TiledProduct> products;
  Results results = results_of(op);
  for (int i = 0; i < (op.gating ? 1 : op.count); ++i) {
    products.push_back({part_of(op, i, kind), std::nullopt, op.columns(), results});
    skip(results, products.back().first.rows);
  }
  if (op.gating && op.count == 2) products[0].second = part_of(op, 1, kind);
  return products;
}

Rows normed(const Queue& queue, Scratch& scratch, const InputNorm& norm, Rows x, int tokens) {
  if (!norm.weight) return x;
  void* out = scratch.take<uint8_t>(int64_t{tokens} * x.columns * size_of(x.dtype));
  layer::add_norm(queue, {.x = x.data,
                          .dtype = x.dtype,
                          .tokens = tokens,
                          .size = x.columns,
                          .norm = {norm.weight, norm.eps, norm.offset},
                          .normed = out});
  return {out, x.dtype, x.columns};
}

}  // namespace

void fused_linear(const Queue& queue, Scratch& scratch, const FusedLinear& op) {
  const OperandKind kind = OperandKind::of(queue.device, op.dtype, op.int8);
  if (op.tokens == 0 || op.rows() == 0) return;
  if (const decode::Product p = decode_product(op, kind); decode::can_multiply(p, kind))
    return decode::multiply(queue, p);

  const std::vector<TiledProduct> products = tiled_products(op, kind);
  int64_t bytes = kind.bytes(op.columns());
  if (op.norm.weight) bytes += int64_t{op.columns()} * size_of(op.dtype);
  for (const TiledProduct& product : products) bytes += product.scratch_bytes();
  for_each_window(scratch, op.tokens, bytes, [&](int64_t first, int tokens) {
    const Routes routes{tokens};
    const Rows rows{row_at(op.x, first, op.columns(), op.dtype), op.dtype, op.columns()};
    const Operand x =
        operand_of(queue, scratch, kind, routes, normed(queue, scratch, op.norm, rows, tokens));
    for (TiledProduct product : products) {
      skip(product.results, first * op.y_columns());
      multiply(queue, scratch, product, x, routes, product.plan(queue.device, kind, tokens));
    }
  });
}

}  // namespace tq::cuda
