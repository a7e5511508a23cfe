// The matmuls are linear's, with a group of one expert's slots in the place of a block of tokens.
// A few tokens' feed-forward layer is three kernels: gate and up with their gating, down, and the
// sum. A sort comes first if they may share experts.
#include "cuda/moe/ops.h"

#include "cuda/linear/decode/product.cuh"
#include "cuda/linear/gating.cuh"
#include "cuda/linear/product.cuh"
#include "cuda/moe/routing.cuh"

namespace tq::cuda {
namespace {

struct GatedRows {
  Sums gate, up;
  int first_up_row;
  Gating gating;

  __device__ float operator()(int, int position, int expert, int column) const {
    return gated(gating, gate.at(position, expert, column),
                 up.at(position, expert, first_up_row + column));
  }
};

// What the last product has left for each slot.
struct ExpertOutputs {
  Sums sums;
  Routes routes;
};

struct Mixing {
  Sums sums;
  Routes routes;
  const void* weights;
  DType weight_dtype;
  bool weights_are_double;
  int tokens, top_k;
  SharedOutput shared;
  Residual residual;
  void* y;
  DType dtype;
};

// Adds up each token's experts, in the order of its choices.
__global__ void mix_kernel(const __grid_constant__ Mixing m) {
  follow_earlier_kernels();
  const int64_t token = thread_item() / m.sums.rows, row = thread_item() % m.sums.rows;
  if (token >= m.tokens) return;
  const auto at = [&](const void* data) {
    return data ? load_float(data, m.dtype, thread_item()) : 0;
  };
  const float residual = at(m.residual.data);
  float total = at(m.shared.data) * (m.shared.weights ? m.shared.weights[token] : 1);
#pragma unroll 4
  for (int slot = token * m.top_k; slot < (token + 1) * m.top_k; ++slot) {
    const int expert = m.routes.expert(slot);
    if (expert == kNoExpert) continue;
    const float weight = m.weights_are_double ? float(static_cast<const double*>(m.weights)[slot])
                                              : load_float(m.weights, m.weight_dtype, slot);
    total = fmaf(weight, m.sums.at(m.routes.position(slot), expert, row), total);
  }
  store_float(m.y, m.dtype, thread_item(), fmaf(m.residual.scale, total, residual));
}

// The slots of some of the tokens, and the plans of the matmuls that they go through.
class Window {
 public:
  Window(const Device& device, const ExpertChoices& choices, int experts, int64_t first, int tokens)
      : device_(device),
        routes_{tokens * choices.top_k, choices.ids.from(first * choices.top_k), experts,
                tokens * choices.top_k},
        is_sorted_(!is_unsorted(tokens, routes_.slots, experts) && routes_.slots > 0) {}

  // Experts are not equally busy, so a block gets room for half as many slots again as the mean.
  MatmulPlan plan(const Weight& weight, const OperandKind& kind) {
    const int groups =
        std::max(is_sorted_ ? std::min(routes_.experts, routes_.slots) : routes_.slots, 1);
    const int mean = std::max(ceil_div(routes_.slots, groups), 1);
    const MatmulPlan plan =
        plan_product(device_, weight.shape, kind, mean + std::min(mean / 2, 32), groups);
    capacity_ = std::min(capacity_, group_capacity(plan, kind));
    return plan;
  }

  // For the decode kernel, in place of plans. Gives the most slots in a group.
  int limit_groups(int tokens) { return capacity_ = is_sorted_ ? tokens : 1; }

  // After all plans are made.
  Routes route(const Queue& queue, Scratch& scratch) const {
    return is_sorted_ ? sorted(queue, scratch, routes_, capacity_) : routes_;
  }

 private:
  const Device& device_;
  Routes routes_;
  bool is_sorted_;
  int capacity_ = INT32_MAX;
};

// Of the operand and the sums of one slot, at most, without a split of K.
int64_t slot_bytes(const WeightShape& shape, const OperandKind& kind) {
  return kind.terms * (int64_t{shape.columns} * size_of(kind.dtype) + int64_t{4} * shape.rows) + 32;
}

OperandKind kind_of(const Queue& queue, const MoeFfn& op, const Weight& weight, bool is_wide) {
  return operand_kind(queue.device, weight.shape.format, op.dtype, op.int8, is_wide);
}

const void* up_bias(const MoeFfn& op) {
  return op.gate_up_bias ? row_at(op.gate_up_bias, 1, op.down.shape.columns, op.dtype) : nullptr;
}

ExpertOutputs tiled_ffn(const Queue& queue, Scratch& scratch, const MoeFfn& op, int64_t first,
                        int tokens) {
  const int hidden = op.down.shape.rows, inner = op.down.shape.columns;
  const Weight& up_weight = op.up ? *op.up : op.gate;
  const OperandKind gate_kind = kind_of(queue, op, op.gate, false),
                    up_kind = kind_of(queue, op, up_weight, false),
                    down_kind = kind_of(queue, op, op.down, true);
  Window window(queue.device, op.choices, op.down.shape.matrices, first, tokens);
  const MatmulPlan gate_plan = window.plan(op.gate, gate_kind),
                   up_plan = window.plan(up_weight, up_kind),
                   down_plan = window.plan(op.down, down_kind);
  const Routes routes = window.route(queue, scratch);
  const auto operand = [&](const OperandKind& kind) {
    return operand_of(queue, scratch, kind, routes, row_at(op.x, first, hidden, op.dtype), op.dtype,
                      hidden, std::max(op.choices.top_k, 1));
  };

  const Operand x = operand(gate_kind);
  const Sums gate = multiply(queue, scratch, op.gate, x, routes, gate_plan,
                             {op.gate_up_bias, op.dtype, 2 * inner});
  GatedRows rows{gate, gate, inner, op.gating};
  if (op.up) {
    rows.up = multiply(queue, scratch, *op.up, up_kind == gate_kind ? x : operand(up_kind), routes,
                       up_plan, {up_bias(op), op.dtype, 2 * inner});
    rows.first_up_row = 0;
  }
  const Operand gated_x = write_operand(queue, scratch, down_kind, routes, rows, inner);
  return {multiply(queue, scratch, op.down, gated_x, routes, down_plan,
                   {op.down_bias, op.dtype, hidden}),
          routes};
}

// Up to twice its tokens, if an expert's slots will seldom overflow a group.
bool is_for_decode_kernel(const MoeFfn& op) {
  const WeightShape& down = op.down.shape;
  const int64_t tokens = op.choices.tokens, slots = tokens * op.choices.top_k;
  const bool are_few =
      tokens <= decode::kMaxTokens ||
      (tokens <= 2 * decode::kMaxTokens && 2 * slots <= decode::kMaxTokens * down.matrices);
  return are_few && slots > 0 && down.matrices > 0 && !forced_plan() &&
         decode::can_read(op.x, down.rows, op.dtype) &&
         decode::can_read(nullptr, down.columns, op.dtype) &&
         (op.up || decode::can_halve(op.gate.shape));
}

ExpertOutputs decode_ffn(const Queue& queue, Scratch& scratch, const MoeFfn& op, int64_t first,
                         int tokens) {
  const int hidden = op.down.shape.rows, inner = op.down.shape.columns;
  Window window(queue.device, op.choices, op.down.shape.matrices, first, tokens);
  const int capacity = window.limit_groups(std::min(tokens, decode::kMaxTokens));
  Routes routes = window.route(queue, scratch);

  // What the gating gives may be beyond FP16.
  const DType between = op.dtype == DType::f16 ? DType::f32 : op.dtype;
  decode::Product gate_up{
      .parts = {decode::part_of(op.gate, op.gate_up_bias, 2 * inner, op.dtype)},
      .part_count = 2,
      .routes = routes,
      .tokens = capacity,
      .x = row_at(op.x, first, hidden, op.dtype),
      .columns = hidden,
      .sharing = op.choices.top_k,
      .is_gated = true,
      .gating = op.gating,
      .y = scratch.take<uint8_t>(int64_t{routes.slots} * inner * size_of(between)),
      .y_dtype = between,
      .y_columns = inner};
  if (op.up) gate_up.parts[1] = decode::part_of(*op.up, up_bias(op), 2 * inner, op.dtype);
  if (!op.up) gate_up.halve(op.dtype);
  float* outputs = scratch.take<float>(int64_t{routes.slots} * hidden);
  decode::multiply(queue, gate_up, op.dtype);
  decode::multiply(queue,
                   {.parts = {decode::part_of(op.down, op.down_bias, hidden, op.dtype)},
                    .part_count = 1,
                    .routes = routes,
                    .tokens = capacity,
                    .x = gate_up.y,
                    .x_is_wide = between == DType::f32,
                    .columns = inner,
                    .y = outputs,
                    .y_dtype = DType::f32,
                    .y_columns = hidden},
                   op.dtype);
  routes.positions = nullptr;  // the outputs are in the order of slots
  return {{.partials = outputs, .parts = 1, .terms = 1, .stride = hidden, .rows = hidden}, routes};
}

void mix(const Queue& queue, const MoeFfn& op, int64_t first, int tokens,
         const ExpertOutputs& outputs) {
  const int hidden = op.down.shape.rows, top_k = op.choices.top_k;
  const auto rows = [&](auto* data) { return data ? row_at(data, first, hidden, op.dtype) : data; };
  const std::optional<DType> dtype = op.router_weights.dtype;
  const void* weights = static_cast<const char*>(op.router_weights.data) +
                        first * top_k * (dtype ? size_of(*dtype) : 8);
  const SharedOutput shared{rows(op.shared.data),
                            op.shared.weights ? op.shared.weights + first : nullptr};
  launch<mix_kernel>(queue, early_grid_for_items(int64_t{tokens} * hidden),
                     Mixing{outputs.sums,
                            outputs.routes,
                            weights,
                            dtype.value_or(DType::f32),
                            !dtype,
                            tokens,
                            top_k,
                            shared,
                            {rows(op.residual.data), op.residual.scale},
                            rows(op.y),
                            op.dtype});
}

}  // namespace

void moe_matmul(const Queue& queue, Scratch& scratch, const MoeMatmul& op) {
  const WeightShape& shape = op.weight.shape;
  const OperandKind kind = operand_kind(queue.device, shape.format, op.dtype, op.int8);
  const int top_k = op.choices.top_k, sharing = op.x_per_choice ? 1 : top_k;
  if (top_k == 0) return;
  for_each_window(
      scratch, op.choices.tokens, top_k * slot_bytes(shape, kind), [&](int64_t first, int tokens) {
        Window window(queue.device, op.choices, shape.matrices, first, tokens);
        const MatmulPlan plan = window.plan(op.weight, kind);
        const Routes routes = window.route(queue, scratch);
        const void* rows = row_at(op.x, first * top_k / sharing, shape.columns, op.dtype);
        const Operand x =
            operand_of(queue, scratch, kind, routes, rows, op.dtype, shape.columns, sharing);
        write_sums(queue, multiply(queue, scratch, op.weight, x, routes, plan, {}), routes,
                   row_at(op.y, first * top_k, shape.rows, op.dtype), shape.rows, op.dtype);
      });
}

void moe_ffn(const Queue& queue, Scratch& scratch, const MoeFfn& op) {
  const auto bytes_of = [&](const Weight& weight, bool is_wide) {
    return slot_bytes(weight.shape, kind_of(queue, op, weight, is_wide));
  };
  const int64_t bytes =
      bytes_of(op.gate, false) + bytes_of(op.down, true) + (op.up ? bytes_of(*op.up, false) : 0);
  const auto ffn = is_for_decode_kernel(op) ? decode_ffn : tiled_ffn;
  for_each_window(scratch, op.choices.tokens, op.choices.top_k * bytes,
                  [&](int64_t first, int tokens) {
                    mix(queue, op, first, tokens, ffn(queue, scratch, op, first, tokens));
                  });
}

}  // namespace tq::cuda
