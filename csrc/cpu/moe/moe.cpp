// Each token is prepared once, then copied next to the others of each expert that it chose, so that
// an expert's product is exactly a linear layer's. routing.h explains slots, groups and windows.
#include "cpu/moe/moe.h"

#include <cstring>

#include "cpu/moe/routing.h"
#include "cpu/scratch.h"

namespace tq::cpu {
namespace {

Multiplier multiplier_for(const Machine& machine, const Experts& experts, DType input) {
  return {machine.kernels, *experts.weight.format, experts.weight.columns, input, experts.int8};
}

// A batch's tokens as one multiplier reads them, and the copies for the current window.
class Inputs {
 public:
  Inputs(const Machine& machine, const Multiplier& multiplier, int64_t top_k)
      : machine_(machine), multiplier_(multiplier), top_k_(top_k) {}

  void reserve(ScratchPlan& plan, int64_t tokens, int64_t capacity) {
    plan.add(&batch_.data, tokens * multiplier_.token_bytes());
    plan.add(&window_, capacity * multiplier_.token_bytes());
    batch_.count = tokens;
  }

  void prepare(const void* x) const { multiplier_.prepare_all(machine_.threads, x, batch_); }

  Tokens gather(const Window& window) const {
    const Tokens tokens{window_, std::ssize(window.slots)};
    const double work = static_cast<double>(tokens.count) * multiplier_.token_bytes();
    for_each_task(machine_.threads, tokens.count, work, [&](int64_t i) {
      multiplier_.copy(batch_, window.slots[i] / top_k_, tokens, i);
    });
    return tokens;
  }

 private:
  const Machine& machine_;
  const Multiplier& multiplier_;
  int64_t top_k_;
  Tokens batch_{};
  uint8_t* window_ = nullptr;
};

// Runs tokens [start, start + count), each with `top_k` choices.
void matmul_batch(const Machine& machine, const MoeMatmul& problem, const Multiplier& multiplier,
                  int64_t top_k, int64_t start, int64_t count) {
  const Weight& weight = problem.experts.weight;
  const std::span ids(problem.choices.ids + start * top_k, count * top_k);
  const Rows y = Rows{problem.y, weight.rows, problem.dtype}.from(start * top_k, 0);
  for (int64_t slot = 0; slot < std::ssize(ids); ++slot) {
    if (ids[slot] == kNoExpert) std::memset(y.from(slot, 0).data, 0, y.stride * size_of(y.dtype));
  }

  const int64_t capacity = window_capacity(ids.size(), multiplier.token_bytes());
  Inputs inputs(machine, multiplier, top_k);
  ScratchPlan plan;
  inputs.reserve(plan, count, capacity);
  plan.allocate();
  inputs.prepare(advanced(problem.x, problem.dtype, start * weight.columns));

  const Routing routing(ids, capacity);
  for (const Window& window : routing.windows()) {
    const Tokens tokens = inputs.gather(window);
    const Rows scattered{y.data, y.stride, y.dtype, window.slots.data()};
    for_each_product(machine.threads, multiplier, window, weight.rows,
                     [&](int32_t expert, Span span, int64_t row, int64_t rows) {
                       multiplier.project({weight.in_stack(expert)}, row, rows, tokens, span,
                                          scattered.from(span.first, row));
                     });
  }
}

struct alignas(64) UpTile {
  float values[std::max(kMaxSpanTokens * kBandRows, kMaxDecodeTokens* kMaxDecodeRows)];
};

class FeedForward {
 public:
  FeedForward(const Machine& machine, const MoeFfn& problem)
      : machine_(machine),
        problem_(problem),
        hidden_(problem.down.weight.rows),
        intermediate_(problem.down.weight.columns),
        top_k_(problem.choices.top_k),
        gate_(multiplier_for(machine, problem.gate, problem.dtype)),
        up_(multiplier_for(machine, problem.up, problem.dtype)),
        down_(multiplier_for(machine, problem.down, DType::f32)),
        shared_inputs_(gate_.prepares_for(up_)),
        gate_inputs_(machine, gate_, top_k_),
        up_inputs_(machine, up_, top_k_) {}

  int64_t token_bytes() const {
    return input_bytes() + sizeof(float) * hidden_ + Routing::kSlotBytes * top_k_;
  }

  void run_batch(int64_t start, int64_t count) {
    const std::span ids(problem_.choices.ids + start * top_k_, count * top_k_);
    const int64_t capacity = allocate(count);
    const void* x = advanced(problem_.x, problem_.dtype, start * hidden_);
    gate_inputs_.prepare(x);
    if (!shared_inputs_) up_inputs_.prepare(x);
    for_each_token(count, [&](int64_t t) { std::fill_n(totals_ + t * hidden_, hidden_, 0.0f); });

    const Routing routing(ids, capacity);
    for (const Window& window : routing.windows()) {
      project_gate_and_up(window);
      project_down(window);
      add_to_totals(window, problem_.router_weights + start * top_k_);
    }

    const Rows y{problem_.y, hidden_, problem_.dtype};
    for_each_token(count, [&](int64_t t) {
      machine_.kernels.finish({.sums = totals_ + t * hidden_,
                               .rows = 1,
                               .columns = hidden_,
                               .y = y.from(start + t, 0).data,
                               .dtype = y.dtype});
    });
  }

 private:
  int64_t input_bytes() const {
    return gate_.token_bytes() + (shared_inputs_ ? 0 : up_.token_bytes());
  }

  // Gives the capacity of a window.
  int64_t allocate(int64_t tokens) {
    const int64_t result_bytes = sizeof(float) * std::max(hidden_, intermediate_);
    const int64_t capacity =
        window_capacity(tokens * top_k_, input_bytes() + result_bytes + down_.token_bytes());
    ScratchPlan plan;
    gate_inputs_.reserve(plan, tokens, capacity);
    if (!shared_inputs_) up_inputs_.reserve(plan, tokens, capacity);
    plan.add(&down_inputs_, capacity * down_.token_bytes());
    plan.add(&results_, capacity * result_bytes);
    plan.add(&totals_, tokens * hidden_ * sizeof(float));
    plan.allocate();
    return capacity;
  }

  template <class Task>
  void for_each_token(int64_t count, const Task& task) const {
    for_each_task(machine_.threads, count, 2.0 * count * hidden_, task);
  }

  Layer layer(const Experts& experts, int32_t expert, const void* biases, int64_t offset) const {
    return {experts.weight.in_stack(expert),
            biases ? advanced(biases, problem_.dtype, offset) : nullptr, problem_.dtype};
  }

  // Leaves the gated values in `results_`. Those of `up` never leave the tile.
  void project_gate_and_up(const Window& window) const {
    const Tokens gate_x = gate_inputs_.gather(window);
    const Tokens up_x = shared_inputs_ ? gate_x : up_inputs_.gather(window);
    const int64_t up_row = problem_.up.weight.rows - intermediate_;
    const auto task = [&](int32_t expert, Span span, int64_t first_row, int64_t rows) {
      const int64_t biases = 2 * intermediate_ * expert;
      const Layer gate = layer(problem_.gate, expert, problem_.gate_up_bias, biases);
      const Layer up =
          layer(problem_.up, expert, problem_.gate_up_bias, biases + intermediate_ - up_row);
      const Span up_span{span.first, span.count, up_.decodes(span.count)};
      float* ups = thread_buffer<UpTile>().values;
      const int step = span.decode ? kMaxDecodeRows : kBandRows;
      for (int64_t row = first_row; row < first_row + rows; row += step) {
        const int width = std::min<int64_t>(step, first_row + rows - row);
        float* gates = results_ + span.first * intermediate_ + row;
        gate_.project(gate, row, width, gate_x, span, {gates, intermediate_, DType::f32});
        up_.project(up, up_row + row, width, up_x, up_span, {ups, step, DType::f32});
        machine_.kernels.apply_gating(problem_.gating, gates, intermediate_, ups, step, span.count,
                                      width);
      }
    };
    for_each_product(machine_.threads, gate_, window, intermediate_, task);
  }

  // Replaces `results_` with the experts' outputs.
  void project_down(const Window& window) const {
    const Tokens x{down_inputs_, std::ssize(window.slots)};
    down_.prepare_all(machine_.threads, results_, x);
    const Rows outputs{results_, hidden_, DType::f32};
    const auto task = [&](int32_t expert, Span span, int64_t row, int64_t rows) {
      const Layer down = layer(problem_.down, expert, problem_.down_bias, hidden_ * expert);
      down_.project(down, row, rows, x, span, outputs.from(span.first, row));
    };
    for_each_product(machine_.threads, down_, window, hidden_, task);
  }

  // Threads take columns, so that a token's experts are always added in the same order.
  void add_to_totals(const Window& window, const float* router_weights) const {
    const double work = 2.0 * window.slots.size() * hidden_;
    const int64_t width = 16 * ceil_div(hidden_, 16 * useful_threads(machine_.threads, work));
    for_each_task(machine_.threads, ceil_div(hidden_, width), work, [&](int64_t task) {
      const int64_t column = task * width, count = std::min(width, hidden_ - column);
      for (int64_t i = 0; const int32_t slot : window.slots) {
        machine_.kernels.add_scaled(results_ + i++ * hidden_ + column, router_weights[slot], count,
                                    totals_ + slot / top_k_ * hidden_ + column);
      }
    });
  }

  const Machine& machine_;
  const MoeFfn& problem_;
  const int64_t hidden_, intermediate_, top_k_;
  const Multiplier gate_, up_, down_;
  const bool shared_inputs_;
  Inputs gate_inputs_, up_inputs_;
  uint8_t* down_inputs_ = nullptr;
  float* results_ = nullptr;  // (slots of a window, intermediate), then (the same, hidden)
  float* totals_ = nullptr;   // (tokens of a batch, hidden)
};

}  // namespace

void moe_matmul(const Machine& machine, const MoeMatmul& problem) {
  const auto [ids, tokens, top_k] = problem.choices;
  if (tokens == 0 || top_k == 0 || problem.experts.weight.rows == 0) return;
  // A choice with an input of its own is a token that makes one choice.
  const int64_t inputs = problem.x_per_choice ? tokens * top_k : tokens;
  const int64_t choices = problem.x_per_choice ? 1 : top_k;
  const Multiplier multiplier = multiplier_for(machine, problem.experts, problem.dtype);
  for_each_batch(inputs, multiplier.token_bytes() + Routing::kSlotBytes * choices,
                 [&](int64_t start, int64_t count) {
                   matmul_batch(machine, problem, multiplier, choices, start, count);
                 });
}

void moe_ffn(const Machine& machine, const MoeFfn& problem) {
  if (problem.down.weight.rows == 0) return;
  FeedForward ffn(machine, problem);
  for_each_batch(problem.choices.tokens, ffn.token_bytes(),
                 [&](int64_t start, int64_t count) { ffn.run_batch(start, count); });
}

}  // namespace tq::cpu
