// The matmuls are linear's, with a group of one expert's slots in the place of a block of tokens.
// One token's feed-forward layer is four kernels: gate and up, their gating, down, and the sum.
#include "cuda/moe/ops.h"

#include "cuda/linear/product.cuh"
#include "cuda/moe/routing.cuh"

namespace tq::cuda {
namespace {

// Comparisons, and not fminf, so that a NaN is passed on.
__device__ float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ float at_least(float value, float limit) { return value < limit ? limit : value; }
__device__ float times_sigmoid(float value, float x) { return value / (1 + expf(-x)); }

__device__ float gated(const Gating& gating, float gate, float up) {
  switch (gating.kind) {
    case Gating::Kind::silu:
      return times_sigmoid(gate, gate) * up;
    case Gating::Kind::gelu:
      return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up;
    case Gating::Kind::gelu_tanh:
      return 0.5f * gate * (1 + tanhf(0.79788456f * gate * (1 + 0.044715f * gate * gate))) * up;
    case Gating::Kind::relu:
      return at_least(gate, 0) * up;
    default:
      gate = at_most(gate, gating.limit);
      return times_sigmoid(gate, gating.alpha * gate) *
             (at_most(at_least(up, -gating.limit), gating.limit) + 1);
  }
}

struct GatedRows {
  Sums gate, up;
  int first_up_row;
  Gating gating;

  __device__ float operator()(int, int position, int expert, int column) const {
    return gated(gating, gate.at(position, expert, column),
                 up.at(position, expert, first_up_row + column));
  }
};

struct Mixing {
  Sums sums;
  Routes routes;
  const void* weights;
  DType weight_dtype;
  bool weights_are_double;
  int tokens, top_k;
  void* y;
  DType dtype;
};

// Adds up each token's experts, in the order of its choices.
__global__ void mix_kernel(const __grid_constant__ Mixing m) {
  follow_earlier_kernels();
  const int64_t token = thread_item() / m.sums.rows, row = thread_item() % m.sums.rows;
  if (token >= m.tokens) return;
  float total = 0;
#pragma unroll 4
  for (int slot = token * m.top_k; slot < (token + 1) * m.top_k; ++slot) {
    const int expert = m.routes.expert(slot);
    if (expert == kNoExpert) continue;
    const float weight = m.weights_are_double ? float(static_cast<const double*>(m.weights)[slot])
                                              : load_float(m.weights, m.weight_dtype, slot);
    total = fmaf(weight, m.sums.at(m.routes.position(slot), expert, row), total);
  }
  store_float(m.y, m.dtype, thread_item(), total);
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
                   row_at(op.y, first * top_k, shape.rows, op.dtype), op.dtype);
      });
}

void moe_ffn(const Queue& queue, Scratch& scratch, const MoeFfn& op) {
  const int hidden = op.down.shape.rows, inner = op.down.shape.columns, top_k = op.choices.top_k;
  const auto kind_of = [&](const Weight& weight, bool is_wide) {
    return operand_kind(queue.device, weight.shape.format, op.dtype, op.int8, is_wide);
  };
  const Weight& up_weight = op.up ? *op.up : op.gate;
  const OperandKind gate_kind = kind_of(op.gate, false), up_kind = kind_of(up_weight, false),
                    down_kind = kind_of(op.down, true);
  const int64_t bytes = slot_bytes(op.gate.shape, gate_kind) +
                        slot_bytes(op.down.shape, down_kind) +
                        (op.up ? slot_bytes(op.up->shape, up_kind) : 0);

  for_each_window(scratch, op.choices.tokens, top_k * bytes, [&](int64_t first, int tokens) {
    Window window(queue.device, op.choices, op.down.shape.matrices, first, tokens);
    const MatmulPlan gate_plan = window.plan(op.gate, gate_kind),
                     up_plan = window.plan(up_weight, up_kind),
                     down_plan = window.plan(op.down, down_kind);
    const Routes routes = window.route(queue, scratch);
    const auto operand = [&](const OperandKind& kind) {
      return operand_of(queue, scratch, kind, routes, row_at(op.x, first, hidden, op.dtype),
                        op.dtype, hidden, std::max(top_k, 1));
    };

    const Operand x = operand(gate_kind);
    const Sums gate = multiply(queue, scratch, op.gate, x, routes, gate_plan,
                               {op.gate_up_bias, op.dtype, 2 * inner});
    GatedRows rows{gate, gate, inner, op.gating};
    if (op.up) {
      const void* bias = op.gate_up_bias ? row_at(op.gate_up_bias, 1, inner, op.dtype) : nullptr;
      rows.up = multiply(queue, scratch, *op.up, up_kind == gate_kind ? x : operand(up_kind),
                         routes, up_plan, {bias, op.dtype, 2 * inner});
      rows.first_up_row = 0;
    }
    const Operand gated_x = write_operand(queue, scratch, down_kind, routes, rows, inner);
    const Sums down = multiply(queue, scratch, op.down, gated_x, routes, down_plan,
                               {op.down_bias, op.dtype, hidden});

    const std::optional<DType> dtype = op.router_weights.dtype;
    const void* weights = static_cast<const char*>(op.router_weights.data) +
                          first * top_k * (dtype ? size_of(*dtype) : 8);
    launch<mix_kernel>(queue, early_grid_for_items(int64_t{tokens} * hidden),
                       Mixing{down, routes, weights, dtype.value_or(DType::f32), !dtype, tokens,
                              top_k, row_at(op.y, first, hidden, op.dtype), op.dtype});
  });
}

}  // namespace tq::cuda
