// Runs every quantizer of one ISA on buffers of exact size, for the sanitizers to watch.
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/quantize/kernels/encode_blocks.h"
#include "cpu/quantize/quantizer.h"

namespace {

// Quantizes a (rows, columns) matrix, stored by rows or by columns; gives whether it was taken.
template <class T>
bool run(const tq::Format& format, const std::vector<T>& weights, tq::DType dtype, int64_t rows,
         bool transposed) {
  const int64_t columns = weights.size() / rows, sizes[] = {rows, columns};
  const int64_t strides[] = {transposed ? 1 : columns, transposed ? rows : 1};
  std::vector<uint8_t> data(rows * format.row_bytes(columns));
  std::vector<float> scales(format.is_fpx() ? rows : 0);
  const tq::Quantizer quantizer(format, tq::TQ_ISA::encode_blocks,
                                {weights.data(), dtype, 2, sizes, strides}, data.data(),
                                scales.data());
  return !quantizer.run(0, quantizer.tasks());
}

}  // namespace

int main() {
  std::mt19937 engine(0);
  std::uniform_real_distribution<float> uniform(-1, 1);
  int checked = 0;
  for (const tq::Format& format : tq::kFormats) {
    if (!format.has_encoder()) continue;
    for (const int64_t rows : {1, 19}) {
      for (const int64_t blocks : {1, format.is_fpx() ? 261 : 9}) {
        const int64_t count = rows * blocks * format.block;
        for (const float size : {0.0f, 1e-38f, 1e-11f, 1.0f, format.max_weight}) {
          std::vector<float> weights(count);
          for (float& weight : weights) weight = size * uniform(engine);
          if (!run(format, weights, tq::DType::f32, rows, size == 1)) return 1;
          weights.back() = __builtin_nanf("");
          if (run(format, weights, tq::DType::f32, rows, false)) return 2;
        }
        std::vector<uint16_t> halves(count);
        for (uint16_t& bits : halves) bits = engine() & 0xbfff;  // below 2 in both types
        if (!run(format, halves, tq::DType::f16, rows, true)) return 3;
        if (!run(format, halves, tq::DType::bf16, rows, false)) return 4;
      }
    }
    ++checked;
  }
  std::printf("%d formats\n", checked);
}
