#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>
#include <vector>

#include "cuda/host/detour.h"
#include "cuda/host/lifetime.h"
#include "cuda/launch.cuh"

namespace tq::cuda {
namespace {

constexpr int64_t kPartAlignment = 256;

// What the callback needs. Its pinned memory holds `has_failed`, the result, and each input.
struct Detour {
  std::shared_ptr<char> pinned;
  HostWork work;
  int64_t result_size;

  int* has_failed() const { return reinterpret_cast<int*>(pinned.get()); }
  char* result() const { return pinned.get() + kPartAlignment; }
};

void run_on_host(void* pointer) noexcept {
  const Detour& detour = *static_cast<const Detour*>(pointer);
  try {
    detour.work(detour.result());
    *detour.has_failed() = 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "torchqkern: error in experts on the CPU: %s\n", error.what());
    std::memset(detour.result(), 0xff, detour.result_size);  // NaN in every float type
    *detour.has_failed() = 1;
  }
}

struct Outcome {
  const volatile int* has_failed;  // in pinned memory, which has one address on host and device
};

__global__ void assert_success(const Outcome outcome) {
  if (threadIdx.x != 0) return;
  TQ_DEVICE_ASSERT(*outcome.has_failed == 0, "experts on the CPU failed, as printed before this");
}

void copy(const Queue& queue, void* to, const void* from, int64_t size, cudaMemcpyKind kind) {
  if (size == 0) return;
  check(cudaMemcpyAsync(to, from, size, kind, static_cast<cudaStream_t>(queue.stream)),
        "copying between the device and pinned memory");
}

}  // namespace

void take_detour(const Queue& queue, std::span<const DeviceBytes> inputs, void* result,
                 int64_t result_size, const PrepareHostWork& prepare) {
  const int64_t first_input = kPartAlignment + round_up(result_size, kPartAlignment);
  int64_t size = first_input;
  for (const DeviceBytes& input : inputs) size += round_up(input.size, kPartAlignment);

  const auto detour = std::make_shared<Detour>(Detour{pinned_for(queue, size), {}, result_size});
  std::vector<void*> copies;
  char* next = detour->pinned.get() + first_input;
  for (const DeviceBytes& input : inputs) {
    copies.push_back(next);
    next += round_up(input.size, kPartAlignment);
  }
  detour->work = prepare(copies);
  if (result_size == 0) return;

  keep_while_queued(queue, detour, [&] {
    for (size_t i = 0; i < inputs.size(); ++i)
      copy(queue, copies[i], inputs[i].data, inputs[i].size, cudaMemcpyDeviceToHost);
    check(cudaLaunchHostFunc(static_cast<cudaStream_t>(queue.stream), run_on_host, detour.get()),
          "queueing work for the CPU");
    copy(queue, result, detour->result(), result_size, cudaMemcpyHostToDevice);
    launch<assert_success>(queue, {.blocks = 1, .threads = kWarpSize},
                           Outcome{detour->has_failed()});
  });
}

}  // namespace tq::cuda
