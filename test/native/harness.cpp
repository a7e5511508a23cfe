// Runs every kernel of one instruction set through the drivers, without torch.
// Usage: harness ISA SUITE. Prints the number of cases that it ran.
#include <algorithm>

#include "cpu/linear/linear.h"
#include "cpu/moe/moe.h"
#include "fixtures.h"
#include "suites.h"

namespace tq::cpu::test {
namespace {

constexpr int kExperts = 3;

void begin_case(const char* op, const RandomWeight& w, int64_t tokens, DType dtype, bool int8) {
  test::begin_case(op + (" " + std::string(w.stack.format.name)),
                   {w.stack.rows, w.stack.columns, tokens, int64_t(dtype), int8});
}

void check_linear(const RandomWeight& w, int64_t tokens, DType dtype, bool int8) {
  begin_case("linear", w, tokens, dtype, int8);
  const Floats x = Floats::random(dtype, tokens * w.stack.columns);
  const Floats bias = Floats::random(dtype, w.stack.rows);
  const Doubles inputs = x.values(), biases = bias.values();
  Doubles expected;
  for (int64_t t = 0; t < tokens; ++t) {
    const Doubles y = w.times(0, inputs.data() + t * w.stack.columns);
    std::ranges::transform(y, biases, std::back_inserter(expected), std::plus());
  }
  check_output(expected, dtype, int8, [&](const Machine& machine, void* y) {
    linear(machine, {{w.weight(), bias.data(), dtype}, x.data(), y, dtype, tokens, int8});
  });
}

// Every token count up to the widest tile has its own kernel. The other shape ends in part of a
// panel, of a chunk and, for FPx, of a block.
void run_linear(const Format& format) {
  const RandomWeight small(format, 1, 9, block_weights(format));
  const RandomWeight ragged(format, 1, 37, kMaxChunk + (format.is_fpx() ? 5 : format.block));
  Bytes canonical(ragged.canonical.size());
  unpack(machine_with(3), ragged.stack, ragged.packed.data(), canonical.data());
  require(canonical == ragged.canonical, "unpack does not undo pack");

  for (const bool int8 : {false, true}) {
    for (int tokens = 1; tokens <= kMaxTileTokens + 1; ++tokens) {
      check_linear(small, tokens, DType::f32, int8);
      if (format.is_fpx() && !int8) check_linear(small, tokens, DType::bf16, int8);
    }
    check_linear(ragged, 1, DType::f16, int8);
    check_linear(ragged, 5, DType::bf16, int8);
    check_linear(RandomWeight(format, 1, 3, 0), 5, DType::f32, int8);
  }
}

// Half of the choices go to the last expert, and some to none.
std::vector<int32_t> skewed_ids(int64_t count) {
  std::vector<int32_t> ids(count);
  for (int32_t& id : ids) id = std::min<int>(generator() % (2 * kExperts), kExperts) - 1;
  return ids;
}

void check_moe_matmul(const RandomWeight& w, int64_t tokens, bool per_choice, DType dtype,
                      bool int8) {
  begin_case("moe_matmul", w, tokens, dtype, int8);
  constexpr int kTopK = 2;
  const std::vector<int32_t> ids = skewed_ids(tokens * kTopK);
  const Floats x = Floats::random(dtype, tokens * (per_choice ? kTopK : 1) * w.stack.columns);
  const Doubles inputs = x.values();
  Doubles expected;
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    const double* input = inputs.data() + (per_choice ? slot : slot / kTopK) * w.stack.columns;
    const Doubles y = ids[slot] < 0 ? Doubles(w.stack.rows) : w.times(ids[slot], input);
    expected.insert(expected.end(), y.begin(), y.end());
  }
  check_output(expected, dtype, int8, [&](const Machine& machine, void* y) {
    moe_matmul(machine,
               {{ids.data(), tokens, kTopK}, {w.weight(), int8}, x.data(), per_choice, y, dtype});
  });
}

double gated(Gating gating, double gate, double up) {
  using enum Gating::Kind;
  if (gating.kind == silu) return gate / (1 + std::exp(-gate)) * up;
  if (gating.kind == gelu) return gate * std::erfc(-gate / std::sqrt(2)) / 2 * up;
  if (gating.kind == relu) return std::max(gate, 0.0) * up;
  if (gating.kind == gelu_tanh) {
    const double z = std::sqrt(2 / M_PI) * (gate + 0.044715 * std::pow(gate, 3));
    return gate * (1 + std::tanh(z)) / 2 * up;
  }
  gate = std::min<double>(gate, gating.limit);
  return gate / (1 + std::exp(-gating.alpha * gate)) *
         (std::clamp<double>(up, -gating.limit, gating.limit) + 1);
}

void check_moe_ffn(const RandomWeight& gate, const RandomWeight& up, const RandomWeight& down,
                   int64_t tokens, Gating gating, DType dtype, bool int8) {
  begin_case("moe_ffn", gate, tokens, dtype, int8);
  constexpr int kTopK = 2;
  const int64_t hidden = down.stack.rows, width = down.stack.columns;
  const std::vector<int32_t> ids = skewed_ids(tokens * kTopK);
  std::vector<float> router(ids.size());
  for (float& weight : router) weight = (1 + generator() % 8) / 64.0f;
  const Floats x = Floats::random(dtype, tokens * hidden);
  const Floats first_bias = Floats::random(dtype, kExperts * 2 * width);
  const Floats second_bias = Floats::random(dtype, kExperts * hidden);
  const Doubles inputs = x.values(), first = first_bias.values(), second = second_bias.values();

  Doubles expected(tokens * hidden);
  for (size_t slot = 0; slot < ids.size(); ++slot) {
    const int64_t e = ids[slot], token = slot / kTopK;
    if (e < 0) continue;
    Doubles values = gate.times(e, &inputs[token * hidden]);
    const Doubles ups = up.times(e, &inputs[token * hidden]);
    for (int64_t i = 0; i < width; ++i) {
      values[i] = gated(gating, values[i] + first[2 * e * width + i],
                        ups[ups.size() - width + i] + first[(2 * e + 1) * width + i]);
    }
    for (int64_t h = 0; const double value : down.times(e, values.data())) {
      expected[token * hidden + h] += router[slot] * (value + second[e * hidden + h]);
      ++h;
    }
  }
  check_output(expected, dtype, int8, [&](const Machine& machine, void* y) {
    moe_ffn(machine, {.choices = {ids.data(), tokens, kTopK},
                      .router_weights = router.data(),
                      .gate = {gate.weight(), int8},
                      .up = {up.weight(), int8},
                      .down = {down.weight(), int8},
                      .gate_up_bias = first_bias.data(),
                      .down_bias = second_bias.data(),
                      .gating = gating,
                      .x = x.data(),
                      .y = y,
                      .dtype = dtype});
  });
}

RandomWeight experts(FormatId id, int64_t rows, int64_t columns) {
  return {format_of(id), kExperts, rows, columns};
}

void run_moe() {
  using enum FormatId;
  const RandomWeight stack = experts(q4_k, 19, 768);
  const RandomWeight fused = experts(fp6_e3m2, 2 * 41, 35), fused_down = experts(fp4_e2m1, 35, 41);
  const RandomWeight gate = experts(q4_0, 32, 64), up = experts(q5_1, 32, 64);
  const RandomWeight down = experts(mxfp4, 64, 32);
  for (const int64_t tokens : {0, 1, 11}) {
    for (const bool int8 : {false, true}) {
      for (const DType dtype : kDTypes)
        check_moe_matmul(stack, tokens, dtype == DType::bf16, dtype, int8);
      check_moe_ffn(gate, up, down, tokens, {Gating::Kind::silu}, DType::bf16, int8);
    }
    for (int kind = 0; kind <= int(Gating::Kind::clamped_swiglu); ++kind) {
      check_moe_ffn(fused, fused, fused_down, tokens, {Gating::Kind(kind), 1.702f, 2}, DType::f32,
                    false);
    }
  }
}

// Enough tokens for several spans, windows and batches, and enough rows for every thread.
void run_threads() {
  using enum FormatId;
  constexpr int64_t kManyTokens = 33'000;
  const RandomWeight thin = experts(fp4_e2m1, 2, 3);
  check_linear(thin, kManyTokens, DType::f32, false);
  check_moe_matmul(thin, kManyTokens, false, DType::f32, false);
  check_moe_ffn(thin, thin, experts(fp4_e2m1, 3, 1), kManyTokens, {Gating::Kind::relu}, DType::f32,
                false);

  const RandomWeight tiny(format_of(q4_0), 1, 64, 256), large(format_of(q4_0), 1, 1024, 4096);
  widest_fork = 0;
  check_linear(tiny, 1, DType::f32, true);
  require(widest_fork == 0, "a tiny product woke other threads");
  check_linear(large, 1, DType::f32, true);
  require(widest_fork == 64, "one token left threads idle");
}

}  // namespace
}  // namespace tq::cpu::test

int main(int count, char** arguments) {
  using namespace tq::cpu::test;
  require(count == 3 && tq::cpu::select_isa(arguments[1]), "usage: harness ISA SUITE");
  const std::string suite = arguments[2];
  if (suite == "linear") for_each_cpu_format(run_linear);
  if (suite == "moe") run_moe();
  if (suite == "attention") run_attention();
  if (suite == "kv_rows") run_kv_rows();
  if (suite == "layer") run_layer();
  if (suite == "team") run_team();
  if (suite == "threads") run_threads();
  std::printf("%d\n", cases);
}
