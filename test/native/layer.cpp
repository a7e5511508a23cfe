// The steps of a decoder layer and the embedding's look-up, against plain float64 code.
#include <numeric>

#include "cpu/layer/recurrent.h"
#include "cpu/layer/steps.h"
#include "fixtures.h"
#include "suites.h"

namespace tq::cpu::test {
namespace {

Norm random_norm(int64_t size) {
  const Doubles weight = Floats::random(DType::f32, size).values();
  return {{weight.begin(), weight.end()}, 0.25f};
}

void normalize(const Norm& norm, Doubles& rows) {
  const size_t size = norm.weight.size();
  for (double* row = rows.data(); row != rows.data() + rows.size(); row += size) {
    const double squares = std::inner_product(row, row + size, row, 0.0);
    for (size_t i = 0; i < size; ++i) {
      row[i] *= norm.weight[i] / std::sqrt(squares / size + norm.epsilon);
    }
  }
}

void check_add_and_norm(int64_t tokens, int64_t size, DType dtype) {
  begin_case("add_and_norm", {tokens, size, int64_t(dtype)});
  const Norm norm = random_norm(size);
  const Floats x = Floats::random(dtype, tokens * size);
  const Floats update = Floats::random(dtype, tokens * size);
  Doubles expected = x.values();
  for (size_t i = 0; const double value : update.values()) expected[i++] += value / 2;
  check_output(expected, dtype, false, [&](const Machine& machine, void* sum) {
    add_and_norm(machine, nullptr,
                 {x.data(), update.data(), .5, sum, nullptr, dtype, tokens, size});
  });
  normalize(norm, expected);
  Floats sum(dtype, tokens * size);
  check_output(expected, dtype, false, [&](const Machine& machine, void* y) {
    add_and_norm(machine, &norm, {x.data(), update.data(), .5, sum.data(), y, dtype, tokens, size});
  });
}

void check_heads(int64_t length, int64_t head_dim, int64_t rotated, bool shares_angles,
                 DType dtype) {
  begin_case("heads", {length, head_dim, rotated, shares_angles, int64_t(dtype)});
  constexpr int64_t kBatch = 2, kHeads = 3;
  const int64_t width = kHeads * head_dim, angles = (shares_angles ? 1 : kBatch) * length;
  const Norm norm = random_norm(head_dim);
  const Floats x = Floats::random(dtype, kBatch * length * width);
  const Floats cos = Floats::random(dtype, angles * rotated);
  const Floats sin = Floats::random(dtype, angles * rotated);
  const Doubles cosines = cos.values(), sines = sin.values();
  Doubles normed = x.values(), expected(normed.size());
  normalize(norm, normed);
  for (int64_t i = 0; i < std::ssize(normed); ++i) {
    const int64_t token = i / width, d = i % head_dim, angle = token % angles * rotated + d;
    const int64_t row = (token / length * kHeads + i % width / head_dim) * length + token % length;
    double& y = expected[row * head_dim + d] = normed[i];
    if (d >= rotated) continue;
    const double partner = d < rotated / 2 ? -normed[i + rotated / 2] : normed[i - rotated / 2];
    y = y * cosines[angle] + partner * sines[angle];
  }
  Rotation rotation{x.data(), width,  cos.data(), sin.data(), shares_angles, nullptr,
                    dtype,    kBatch, length,     kHeads,     head_dim,      rotated};
  check_output(expected, dtype, false, [&](const Machine& machine, void* y) {
    rotation.y = y;
    rotate_heads(machine, &norm, rotation);
  });

  Floats apart(dtype, normed.size()), joined(dtype, normed.size());
  rotation.cos = rotation.sin = nullptr, rotation.rotated = 0, rotation.y = apart.data();
  with_fresh_scratch([&] { rotate_heads(machine_with(3), nullptr, rotation); });
  join_heads(machine_with(3), apart.data(), joined.data(), kBatch, length, kHeads,
             head_dim * size_of(dtype));
  require(joined.bytes == x.bytes, "joining the heads does not undo parting them");
}

void check_route(int64_t tokens, int64_t experts, int64_t top_k, bool renormalize, DType dtype) {
  begin_case("route", {tokens, experts, top_k, renormalize, int64_t(dtype)});
  constexpr int64_t kHidden = 21;
  const Floats x = Floats::random(dtype, tokens * kHidden);
  const Floats weight = Floats::random(dtype, experts * kHidden);
  const Doubles inputs = x.values(), weights = weight.values();
  std::vector<int32_t> expected_ids, ids(tokens * top_k);
  Doubles expected;
  for (int64_t t = 0; t < tokens; ++t) {
    const double* row = &inputs[t * kHidden];
    std::vector<std::pair<double, int>> ranked;
    for (int e = 0; e < experts; ++e) {
      ranked.push_back({std::inner_product(row, row + kHidden, &weights[e * kHidden], 0.0), e});
    }
    std::sort(ranked.rbegin(), ranked.rend());
    double total = 0;
    for (int k = 0; k < (renormalize ? top_k : experts); ++k) total += std::exp(ranked[k].first);
    for (int k = 0; k < top_k; ++k) {
      expected.push_back(std::exp(ranked[k].first) / total);
      expected_ids.push_back(ranked[k].second);
    }
  }
  check_output(expected, DType::f32, false, [&](const Machine& machine, void* shares) {
    route(machine, {x.data(), dtype, weight.data(), dtype, renormalize, ids.data(),
                    static_cast<float*>(shares), tokens, kHidden, experts, top_k});
  });
  require(ids == expected_ids, "the wrong experts were chosen");
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void check_convolution(int64_t length, int channels, int taps, DType dtype) {
  begin_case("causal_conv", {length, channels, taps, int64_t(dtype)});
  const Floats x = Floats::random(dtype, length * channels);
  const Floats weight = Floats::random(dtype, channels * taps);
  const Floats state = Floats::random(dtype, channels * taps);
  const Doubles inputs = x.values(), weights = weight.values();
  Doubles window = state.values(), expected;
  for (size_t i = 0; i < inputs.size(); ++i) {
    double* own = &window[i % channels * taps];
    *std::shift_left(own, own + taps, 1) = inputs[i];
    const double sum = std::inner_product(own, own + taps, &weights[i % channels * taps], 0.0);
    expected.push_back(sum * sigmoid(sum));
  }
  check_output(expected, dtype, false, [&](const Machine& machine, void* y) {
    Floats moved = state;
    const TokenRows rows{x.data(), 0, channels};
    causal_conv(machine, {rows, moved.data(), weight.data(), nullptr, y, dtype, 1, length, channels,
                          taps, true, false});
    require(moved.values() == window, "the state is not the latest inputs");
  });
}

// One head. Its rate and its step's bias are one number, as are each token's write and step.
void check_delta(int64_t length, int key_dim, int value_dim, DType dtype) {
  begin_case("gated_delta", {length, key_dim, value_dim, int64_t(dtype)});
  const int width = 2 * key_dim + value_dim;
  const Floats qkv = Floats::random(dtype, length * width), step = Floats::random(dtype, length);
  const Floats gate = Floats::random(dtype, length * value_dim), rate = Floats::random(dtype, 1);
  const Floats state = Floats::random(DType::f32, key_dim * value_dim);
  const Norm norm = random_norm(value_dim);
  const Doubles inputs = qkv.values(), steps = step.values();
  const double log_rate = rate.values()[0];
  const auto size = [&](const double* x) {
    return std::sqrt(std::inner_product(x, x + key_dim, x, 1e-6));
  };
  Doubles memory = state.values(), expected(length * value_dim);
  for (int64_t t = 0; t < length; ++t) {
    const double *q = &inputs[t * width], *k = q + key_dim, *v = k + key_dim;
    const double decay = std::pow(sigmoid(-steps[t] - log_rate), std::exp(log_rate));
    const double key_size = size(k), query_size = size(q) * std::sqrt(key_dim);
    for (int j = 0; j < value_dim; ++j) {
      double change = v[j];
      for (int i = 0; i < key_dim; ++i) {
        change -= k[i] / key_size * (memory[i * value_dim + j] *= decay);
      }
      for (int i = 0; i < key_dim; ++i) {
        memory[i * value_dim + j] += k[i] / key_size * change * sigmoid(steps[t]);
        expected[t * value_dim + j] += q[i] / query_size * memory[i * value_dim + j];
      }
    }
  }
  normalize(norm, expected);
  for (size_t i = 0; const double z : gate.values()) expected[i++] *= z * sigmoid(z);
  check_output(expected, dtype, false, [&](const Machine& machine, void* y) {
    Floats moved = state;
    const TokenRows rows{qkv.data(), 0, width}, gates{gate.data(), 0, value_dim},
        each{step.data(), 0, 1};
    const FloatVector one{rate.data(), dtype}, weight{norm.weight.data(), DType::f32};
    gated_delta(machine, {rows, gates, each, each, reinterpret_cast<float*>(moved.data()), one, one,
                          weight, y, dtype, 1, length, 1, 1, key_dim, value_dim, norm.epsilon});
  });
}

// The last row is in a panel of its own, with no other after it.
void check_look_up(const Format& format) {
  begin_case("look_up_rows " + std::string(format.name), {});
  const int64_t columns = kMaxChunk + (format.is_fpx() ? 5 : format.block), ids[] = {17, 32, 0};
  const RandomWeight w(format, 1, 33, columns);
  Doubles expected;
  for (const int64_t id : ids) {
    std::copy_n(&w.dense[id * columns], columns, std::back_inserter(expected));
  }
  const DType dtype = kDTypes[int(format.id) % 3];
  check_output(expected, dtype, false, [&](const Machine& machine, void* y) {
    look_up_rows(machine, w.weight(), ids, {y, columns, dtype});
  });
}

}  // namespace

void run_layer() {
  for (const DType dtype : kDTypes) {
    for (const int64_t tokens : {0, 1, 9}) {
      for (const int64_t size : {1, 32, 37}) check_add_and_norm(tokens, size, dtype);
      check_heads(tokens, 32, 32, true, dtype);
      check_heads(tokens, 7, 4, false, dtype);
      check_route(tokens, 11, 3, true, dtype);
      check_route(tokens, 8, 2, false, dtype);
      check_route(tokens, 1, 1, true, dtype);
      for (const int taps : {3, 4, kMaxTaps}) check_convolution(tokens, 131, taps, dtype);
      check_delta(4 * tokens, 5, 53, dtype);
    }
  }
  check_add_and_norm(17, 1000, DType::bf16);  // enough for two threads
  check_delta(1, kMaxStateSide, kMaxStateSide, DType::f32);
  for_each_cpu_format(check_look_up);
}

}  // namespace tq::cpu::test
