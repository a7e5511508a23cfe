// Random inputs in buffers of exactly their size, and a plain float64 product to compare with.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/isa.h"
#include "cpu/linear/repack.h"

namespace tq::cpu::test {

using Bytes = std::vector<uint8_t>;
using Doubles = std::vector<double>;

inline constexpr DType kDTypes[] = {DType::f32, DType::bf16, DType::f16};

inline std::mt19937 generator;
inline std::string current_case;
inline int cases = 0, widest_fork = 0;

inline void begin_case(const std::string& name, std::initializer_list<int64_t> numbers) {
  current_case = name;
  for (const int64_t n : numbers) current_case += " " + std::to_string(n);
  ++cases;
}

inline void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "%s: %s\n", current_case.c_str(), what);
  std::exit(1);
}

// Runs the workers last to first, so that most tasks are stolen from their owner.
inline Machine machine_with(int threads) {
  const auto fork = [](void*, int workers, Threads::Body body, void* context) {
    widest_fork = std::max(widest_fork, workers);
    for (int worker = workers; worker-- > 0;) body(worker, worker + 1, context);
  };
  return {active_isa().kernels, {threads, fork}};
}

// A new thread has no scratch yet, so the sanitizer sees the true end of what a call asks for.
template <class Call>
void with_fresh_scratch(const Call& call) {
  std::thread(call).join();
}

template <class Run>
void for_each_cpu_format(const Run& run) {
  for (const Format& format : kFormats) {
    if (active_isa().kernels.find_format(format.id)) run(format);
  }
}

// Activations, biases and outputs.
struct Floats {
  DType dtype;
  Bytes bytes;

  Floats(DType dtype, int64_t count) : dtype(dtype), bytes(count * size_of(dtype), 0xff) {}  // NaN

  static Floats random(DType dtype, int64_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(generator);
    Floats result(dtype, count);
    active_isa().kernels.finish(
        {.sums = values.data(), .rows = 1, .columns = count, .y = result.data(), .dtype = dtype});
    return result;
  }

  uint8_t* data() { return bytes.data(); }
  const uint8_t* data() const { return bytes.data(); }

  Doubles values() const {
    std::vector<float> floats(bytes.size() / size_of(dtype));
    active_isa().kernels.to_floats(data(), dtype, floats.size(), floats.data());
    return {floats.begin(), floats.end()};
  }
};

// A stack of weights with random codes, and block scales near 2^-8.
struct RandomWeight {
  Stack stack;
  Bytes canonical, packed;
  std::vector<float> scales;
  Doubles dense;

  RandomWeight(const Format& format, int64_t matrices, int64_t rows, int64_t columns)
      : stack{format, matrices, rows, columns},
        canonical(matrices * rows * format.row_bytes(columns)),
        packed(matrices * panel_count(rows) * panel_bytes(format, columns)),
        scales(format.has_row_scales ? matrices * rows : 0) {
    for (uint8_t& byte : canonical) byte = generator();
    for (float& scale : scales) scale = (1 + generator() % 8) / 256.0f;
#define TQ_TAME(name) \
  if (format.id == FormatId::name) tame<Described<FormatId::name>>();
    TQ_GGML_FORMATS(TQ_TAME)
#undef TQ_TAME
    pack(machine_with(3), stack, canonical.data(), packed.data());
    Floats values(DType::f32, matrices * rows * columns);
    dequantize(machine_with(3), stack, packed.data(), weight().scales, values.data(), DType::f32);
    dense = values.values();
  }

  Weight weight() const {
    return {&stack.format, packed.data(), scales.empty() ? nullptr : scales.data(), stack.rows,
            stack.columns};
  }

  // Matrix `index` times x: (columns,).
  Doubles times(int64_t index, const double* x) const {
    Doubles y(stack.rows);
    const double* w = dense.data() + index * stack.rows * stack.columns;
    for (double& sum : y) {
      for (int64_t k = 0; k < stack.columns; ++k) sum += *w++ * x[k];
    }
    return y;
  }

 private:
  template <class F>
  void tame() {
    if constexpr (requires { F::kExponentBits; }) tame(F::kExponentBits);
  }

  template <int kScales, int kWidth>
  void tame(const int (&exponents)[kScales][kWidth]) {
    const int biased = std::max((1 << (kWidth - 1)) - 1 - 8, 0);
    for (size_t block = 0; block < canonical.size(); block += block_bytes(stack.format)) {
      for (const auto& bits : exponents) {
        for (int i = 0; i < kWidth; ++i) {
          uint8_t& byte = canonical[block + bits[i] / 8];
          byte = (byte & ~(1 << bits[i] % 8)) | (biased >> i & 1) << bits[i] % 8;
        }
      }
    }
  }
};

inline double relative_error(const Doubles& actual, const Doubles& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; const double value : actual) {
    error += std::pow(value - expected[i], 2);
    size += std::pow(expected[i++], 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

// Calls run(machine, y) at two thread counts, and checks both outputs. The Python tests hold the
// kernels to their exact bounds; these are loose enough for any random draw.
template <class Run>
void check_output(const Doubles& expected, DType dtype, bool int8, const Run& run) {
  Floats alone(dtype, expected.size()), shared(dtype, expected.size());
  with_fresh_scratch([&] { run(machine_with(1), alone.data()); });
  with_fresh_scratch([&] { run(machine_with(64), shared.data()); });
  require(alone.bytes == shared.bytes, "the result depends on the number of threads");

  const double bound = int8 ? 8e-2 : dtype == DType::f32 ? 1e-5 : 5e-3;
  require(relative_error(alone.values(), expected) <= bound, "the result is wrong");
}

}  // namespace tq::cpu::test
