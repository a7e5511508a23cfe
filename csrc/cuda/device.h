// What launch planning knows of a GPU.
#pragma once

namespace tq::cuda {

// The instructions in the code that runs on a device. It is that of the build, not of the card:
// PTX for 8.0 that the driver compiles for an H100 is still sm80. Each level adds to the last.
enum class Level {
  sm75 = 1,  // FP16 MMA
  sm80,      // BF16 MMA, cp.async
  sm90,      // clusters, overlap of dependent launches; newer cards too
  sm90a,     // wgmma and the tensor copy engine; Hopper alone
};

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxClusterSize = 8;

template <class A, class B>
constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

struct Device {
  int index;
  Level level;
  int multiprocessors;
  int shared_bytes;   // the most that one block may have
  float memory_rate;  // bytes that DRAM can give in one cycle of the multiprocessors
  // How many clusters of each size run at once, at one block a multiprocessor; 0 below sm90.
  // A cluster lies within one group of multiprocessors, so large ones leave some idle.
  int clusters[kMaxClusterSize + 1];
};

// Where work is queued. `stream` is a cudaStream_t of `device`, which must be current.
struct Queue {
  const Device& device;
  void* stream;
};

// Makes the device current and describes it. The driver is asked once for each device.
const Device& use_device(int index);

}  // namespace tq::cuda
