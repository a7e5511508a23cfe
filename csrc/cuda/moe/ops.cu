// The matmuls are linear's, with a group of one expert's slots in the place of a block of tokens.
// A feed-forward layer is three kernels: gate and up with their gating, down, and the sum. If
// tokens may share experts a sort comes first, and for the tiled kernels, a gathering of x.
#include "cuda/moe/ops.h"

#include "cuda/linear/decode/product.cuh"
#include "cuda/linear/product.cuh"
#include "cuda/moe/mixing.cuh"
#include "cuda/moe/routing.cuh"

namespace tq::cuda {
namespace {

constexpr int kRoutingBytes = 32;  // of scratch memory for a slot

// The slots of some of the tokens, and the plans of the matmuls that they go through.
class Window {
 public:
  Window(const Device& device, const ExpertChoices& choices, int experts, int64_t first, int tokens)
      : device_(device),
        routes_{tokens * choices.top_k,
                choices.ids ? choices.ids.from(first * choices.top_k) : Indices{}, experts,
                tokens * choices.top_k},
        tokens_(tokens),
        is_sorted_(choices.ids && !is_unsorted(tokens, routes_.slots, experts) &&
                   routes_.slots > 0) {}

  const Routes& unsorted() const { return routes_; }

  // Experts are not equally busy, so a block gets room for half as many slots again as the mean.
  MatmulPlan plan(const TiledProduct& product, const OperandKind& kind) {
    if (!routes_.ids) return product.plan(device_, kind, routes_.slots);
    const int groups =
        std::max(is_sorted_ ? std::min(routes_.experts, routes_.slots) : routes_.slots, 1);
    const int mean = std::max(ceil_div(routes_.slots, groups), 1);
    const MatmulPlan plan = product.plan(device_, kind, mean + std::min(mean / 2, 32), groups);
    capacity_ = std::min(capacity_, group_capacity(plan));
    return plan;
  }

  // Up to twice the decode kernel's tokens, if an expert's slots will seldom overflow a group.
  bool has_few_tokens() const {
    constexpr int kMost = decode::kMaxTokens;
    return routes_.slots > 0 && routes_.experts > 0 &&
           (tokens_ <= kMost ||
            (tokens_ <= 2 * kMost && 2 * routes_.slots <= kMost * routes_.experts));
  }

  // The same product for that kernel, as yet with no routes.
  decode::Product for_decoding(const TiledProduct& product, const Rows& x) const {
    decode::Product p{.parts = {product.first, product.second.value_or(Part{})},
                      .part_count = 1 + product.second.has_value(),
                      .tokens = is_sorted_ ? std::min(tokens_, decode::kMaxTokens) : 1,
                      .x = x,
                      .results = product.results};
    p.results.by_position = false;
    return p;
  }

  // After all plans are made, or with a capacity in their place.
  Routes route(const Queue& queue, Scratch& scratch, int capacity = INT32_MAX) const {
    return is_sorted_ ? sorted(queue, scratch, routes_, std::min(capacity, capacity_)) : routes_;
  }

 private:
  const Device& device_;
  Routes routes_;
  int tokens_;
  bool is_sorted_;
  int capacity_ = INT32_MAX;
};

void multiply_window(const Queue& queue, Scratch& scratch, const MoeMatmul& op, Window& window,
                     const TiledProduct& product, const OperandKind& kind, const Rows& x) {
  decode::Product few = window.for_decoding(product, x);
  if (!op.is_backward && window.has_few_tokens() && decode::can_multiply(few, kind)) {
    few.routes = window.route(queue, scratch, few.tokens);
    return decode::multiply(queue, few);
  }
  const MatmulPlan plan = window.plan(product, kind);
  const Routes routes = window.route(queue, scratch);
  multiply(queue, scratch, product,
           op.is_backward ? backward_operand_of(queue, scratch, kind, routes, x, op.weight)
                          : operand_of(queue, scratch, kind, routes, x),
           routes, plan);
}

// The two products of a feed-forward layer. What they give may be beyond FP16, so only BF16 keeps
// its own type between them.
struct Ffn {
  DType between;
  OperandKind x_kind, inner_kind;
  TiledProduct gate_up, down;

  Ffn(const Device& device, const MoeFfn& op)
      : between(op.dtype == DType::bf16 ? DType::bf16 : DType::f32),
        x_kind(OperandKind::of(device, op.dtype, op.int8)),
        inner_kind(OperandKind::of(device, between, x_kind.terms == 1)) {
    const int hidden = op.down.shape.rows, inner = op.down.shape.columns;
    gate_up = {.first = Part::of(op.gate, op.gate_up_bias, 2 * inner, x_kind.dtype),
               .columns = hidden,
               .results = {.dtype = op.dtype,
                           .is_gated = true,
                           .gating = op.gating,
                           .y_dtype = between,
                           .y_stride = inner,
                           .by_position = true}};
    if (op.up) {
      const void* bias = op.gate_up_bias ? row_at(op.gate_up_bias, 1, inner, op.dtype) : nullptr;
      gate_up.second = Part::of(*op.up, bias, 2 * inner, x_kind.dtype);
    }
    down = {.first = Part::of(op.down, op.down_bias, hidden, x_kind.dtype),
            .columns = inner,
            .results = {.dtype = op.dtype, .y_dtype = between, .y_stride = hidden}};
  }

  int64_t slot_bytes() const {
    return x_kind.bytes(gate_up.columns) + inner_kind.bytes(down.columns) +
           gate_up.scratch_bytes() + (int64_t{gate_up.columns} + down.columns) * size_of(between) +
           kRoutingBytes;
  }

  // Leaves each slot's output in down.results.y.
  void run(const Queue& queue, Scratch& scratch, Window& window, const Rows& x) {
    for (Results* results : {&gate_up.results, &down.results}) {
      results->y = scratch.take<uint8_t>(int64_t{window.unsorted().slots} * results->y_stride *
                                         size_of(between));
    }
    const Rows inner{gate_up.results.y, between, down.columns};
    decode::Product first = window.for_decoding(gate_up, x),
                    second = window.for_decoding(down, inner);
    if (window.has_few_tokens() && decode::can_multiply(first, x_kind) &&
        decode::can_multiply(second, inner_kind)) {
      first.routes = second.routes = window.route(queue, scratch, first.tokens);
      decode::multiply(queue, first);
      return decode::multiply(queue, second);
    }
    const MatmulPlan first_plan = window.plan(gate_up, x_kind),
                     second_plan = window.plan(down, inner_kind);
    const Routes routes = window.route(queue, scratch);
    multiply(queue, scratch, gate_up, operand_of(queue, scratch, x_kind, routes, x), routes,
             first_plan);
    // Its rows are in the order of positions already, and those that are unused do no harm.
    multiply(queue, scratch, down, operand_of(queue, scratch, inner_kind, {routes.slots}, inner),
             routes, second_plan);
  }
};

}  // namespace

void moe_matmul(const Queue& queue, Scratch& scratch, const MoeMatmul& op) {
  const WeightShape& shape = op.weight.shape;
  const OperandKind kind = OperandKind::of(queue.device, op.dtype, op.int8);
  const int top_k = op.choices.top_k, sharing = op.x_per_choice ? 1 : top_k;
  const int x_columns = op.is_backward ? shape.rows : shape.columns,
            y_columns = op.is_backward ? shape.columns : shape.rows;
  if (top_k == 0) return;
  TiledProduct product{.first = Part::of(op.weight, nullptr, 0, kind.dtype),
                       .columns = shape.columns,
                       .results = {.dtype = op.dtype, .y_dtype = op.dtype, .y_stride = y_columns},
                       .is_backward = op.is_backward};
  const int64_t bytes = top_k * (kind.bytes(x_columns) + kRoutingBytes);
  for_each_window(scratch, op.choices.tokens, bytes, [&](int64_t first, int tokens) {
    Window window(queue.device, op.choices, shape.matrices, first, tokens);
    const Rows x{row_at(op.x, first * top_k / sharing, x_columns, op.dtype), op.dtype, x_columns,
                 sharing};
    product.results.y = row_at(op.y, first * top_k, y_columns, op.dtype);
    multiply_window(queue, scratch, op, window, product, kind, x);
    if (op.choices.ids)
      clear_unrouted(queue, window.unsorted(), product.results.y, y_columns, op.dtype);
  });
}

void moe_ffn(const Queue& queue, Scratch& scratch, const MoeFfn& op) {
  Ffn ffn(queue.device, op);
  const int hidden = op.down.shape.rows, top_k = op.choices.top_k;
  for_each_window(
      scratch, op.choices.tokens, top_k * ffn.slot_bytes(), [&](int64_t first, int tokens) {
        Window window(queue.device, op.choices, op.down.shape.matrices, first, tokens);
        const Rows x{row_at(op.x, first, hidden, op.dtype), op.dtype, hidden, std::max(top_k, 1)};
        ffn.run(queue, scratch, window, x);
        mix(queue, op, first, tokens, window.unsorted(), ffn.down.results.y, ffn.between);
      });
}

}  // namespace tq::cuda
