// Small kernels that each run one primitive of ptx.cuh on given words. Their outputs
// are recorded in torchqkern/_backends/cuda/probes.py, and both the emulator and `check` must
// repeat them.
#pragma once

#include <cstdint>
#include <string_view>

#include "cuda/device.h"

namespace tq::cuda {

inline constexpr int kProbeWords = 2048;

// `input` and `output` have kProbeWords words, and `output` starts as zeros. Gives false, having
// run nothing, if the device lacks the primitive.
bool run_probe(const Queue& queue, std::string_view name, const uint32_t* input, uint32_t* output);

}  // namespace tq::cuda
