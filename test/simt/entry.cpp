// What emulator.py calls. It takes the place of the torch bindings and of device.cu.
#include "cuda/fpx/ops.h"
#include "cuda/hooks.h"
#include "machine.h"

namespace tq::cuda {

const Device& use_device(int) { return simt::settings.device; }

namespace {

Queue queue() { return {simt::settings.device, nullptr}; }

fpx::WeightShape stack_of(const char* format, int matrices, int rows, int columns) {
  return {shape_of(format, rows, columns).format, matrices, rows, columns};
}

}  // namespace

TQ_EXPORT const char* simt_configure(int index, int level, int multiprocessors, int shared_bytes,
                                     int memory_rate, unsigned seed, const char* removed_site) {
  Device device{index, Level(level), multiprocessors, shared_bytes, float(memory_rate), {}};
  for (int size = 1; size <= kMaxClusterSize && device.level >= Level::sm90; ++size) {
    device.clusters[size] = multiprocessors / size;
  }
  simt::settings = {device, seed, removed_site, {}};
  return "";
}

TQ_EXPORT const char* simt_sites() {
  return answer([](std::ostream& out) {
    for (const std::string& site : simt::settings.sites) out << site << '\n';
  });
}

TQ_EXPORT const char* simt_pack(const char* format, int matrices, int rows, int columns,
                                const uint8_t* data, uint8_t* packed) {
  return answer(
      [&](auto&) { fpx::pack(queue(), stack_of(format, matrices, rows, columns), data, packed); });
}

TQ_EXPORT const char* simt_unpack(const char* format, int matrices, int rows, int columns,
                                  const uint8_t* packed, uint8_t* data) {
  return answer([&](auto&) {
    fpx::unpack(queue(), stack_of(format, matrices, rows, columns), packed, data);
  });
}

TQ_EXPORT const char* simt_dequantize(const char* format, int matrices, int rows, int columns,
                                      const uint8_t* packed, const float* scales, DType dtype,
                                      void* weight) {
  return answer([&](auto&) {
    fpx::dequantize(queue(), stack_of(format, matrices, rows, columns), packed, scales, dtype,
                    weight);
  });
}

// `allocate` gives scratch memory.
TQ_EXPORT const char* simt_linear(const char* format, int rows, int columns, int tokens,
                                  DType dtype, const uint8_t* packed, const float* scales,
                                  const void* bias, const void* x, void* y,
                                  uint8_t* (*allocate)(int64_t)) {
  return answer([&](auto&) {
    const fpx::Linear op{
        shape_of(format, rows, columns), packed, scales, bias, x, y, tokens, dtype};
    const fpx::Plan plan = fpx::plan_linear(queue().device, op, forced_plan());
    fpx::linear(queue(), op, plan, allocate(fpx::scratch_bytes(queue().device, op, plan)));
  });
}

}  // namespace tq::cuda
