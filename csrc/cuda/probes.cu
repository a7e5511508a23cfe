#include "cuda/elements.cuh"
#include "cuda/probes.h"
#include "cuda/tensor_map.cuh"

namespace tq::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadWords = kProbeWords / kThreads;
constexpr int kBoxRows = 32;
constexpr int kBoxBytes = kBoxRows * kSwizzledRowBytes;

struct Probe {
  CUtensorMap map;
  const uint32_t* input;
  uint32_t* output;

  __device__ uint32_t in(int i) const { return input[threadIdx.x * kThreadWords + i]; }
  __device__ uint32_t& out(int i) const { return output[threadIdx.x * kThreadWords + i]; }

  // Two integers from -8 to 7, whose products add up exactly in any order.
  template <DType T>
  __device__ uint32_t integers(int i) const {
    return ptx::round_pair<T>(int(in(i) & 15) - 8, int(in(i) >> 4 & 15) - 8);
  }
  // Weights as the kernels have them, which in FP16 include subnormals.
  template <DType T>
  __device__ uint32_t weights(int i) const {
    return T == DType::f16 ? in(i) & 0x87008700 : integers<T>(i);
  }
};

__global__ void permute_probe(const Probe p) {
  for (int i = 0; i < 8; ++i) p.out(i) = ptx::permute(p.in(i), p.in(8 + i) & 0xbbbb);
}

// A cleared exponent bit keeps out NaNs, whose payloads are not specified.
__global__ void convert_probe(const Probe p) {
  for (int i = 0; i < 4; ++i) {
    const float any = __uint_as_float(p.in(i) & ~0x00800000);
    const float near_f16 = ptx::f16_to_float(p.in(4 + i) & 0xfbff) * (1 + (p.in(8 + i) & 7) / 2.0f);
    p.out(i) = __float_as_uint(near_f16);
    p.out(4 + i) = ptx::round_pair<DType::f16>(any, near_f16);
    p.out(8 + i) = ptx::round_pair<DType::bf16>(near_f16, any);
  }
}

// Subnormals and the smallest normal numbers, times 2^124.
__global__ void multiply_probe(const Probe p) {
  for (int i = 0; i < 16; ++i) p.out(i) = ptx::multiply_bf16x2(p.in(i) & 0x83ff83ff, 0x7d807d80);
}

__global__ void load_matrices_probe(const Probe p) {
  uint8_t* rows = ptx::shared_memory();
  ptx::copy_async(rows + threadIdx.x * kChunkBytes, p.input + 4 * threadIdx.x, p.in(0) % 8 != 0);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::sync_block();
  uint32_t matrices[4];
  ptx::load_matrices(matrices, rows + p.in(1) % kThreads * kChunkBytes);
  for (int i = 0; i < 4; ++i) p.out(i) = matrices[i];
}

__global__ void bits_probe(const Probe p) {
  for (int i = 0; i < 4; ++i) {
    const uint32_t a = p.in(i), b = p.in(4 + i), c = p.in(8 + i);
    p.out(i) = ptx::permute(a, b, c);
    p.out(4 + i) = ptx::mask_xor(a, b, c);
    p.out(8 + i) = ptx::shift_right(a, b, c % 32);
    p.out(12 + i) = ptx::shuffle(a, b % kWarpSize) + ptx::shuffle_xor(c, 1 << i);
  }
}

template <DType T>
__global__ void subtract_probe(const Probe p) {
  for (int i = 0; i < 8; ++i)
    p.out(i) = ptx::subtract_pair<T>(p.integers<T>(i), p.integers<T>(8 + i));
}

// A cleared exponent bit keeps out infinities and NaNs.
template <DType T>
__global__ void multiply_add_probe(const Probe p) {
  for (int i = 0; i < 5; ++i) {
    p.out(i) = ptx::multiply_add_pair<T>(p.integers<T>(i), p.in(5 + i) & 0xbfffbfff,
                                         p.in(10 + i) & 0xbfffbfff);
  }
}

__global__ void lanes_probe(const Probe p) {
  for (int i = 0; i < 4; ++i) {
    p.out(i) = ptx::transpose(p.in(i));
    p.out(4 + i) = ptx::shuffle_in_four(p.in(4 + i) % 1024, i);
    p.out(8 + i) = ptx::ballot(p.in(8 + i) % 2);
  }
}

// Whether each is as near as its comment says, since their bits are not specified.
__global__ void approximations_probe(const Probe p) {
  const auto is_near = [](float actual, float expected, float bound) {
    return fabsf(actual - expected) <= bound * fabsf(expected);
  };
  for (int i = 0; i < 4; ++i) {
    const float x = int(p.in(i)) * 0x1p-28f, large = 2 + x * x;
    p.out(i) =
        is_near(ptx::fast_exp2(x), exp2f(x), 1e-6f) && ptx::fast_exp2(-large * 0x1p127f) == 0;
    p.out(4 + i) = is_near(ptx::fast_tanh(x), tanhf(x), 0x1p-11f);
    p.out(8 + i) = is_near(ptx::fast_log2(large), log2f(large), 1e-6f);
    p.out(12 + i) = is_near(ptx::fast_reciprocal(large) * large, 1, 1e-6f);
  }
}

// A copy of no bytes is given no address, as attention's are past the last key.
__global__ void transpose_probe(const Probe p) {
  uint8_t* rows = ptx::shared_memory();
  const int bytes = p.in(0) % 17;
  ptx::copy_first_bytes_async(rows + threadIdx.x * kChunkBytes,
                              bytes ? p.input + 4 * threadIdx.x : nullptr, bytes);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::sync_block();
  uint32_t matrices[4];
  ptx::load_transposed_matrices(matrices, rows + p.in(1) % kThreads * kChunkBytes);
  for (int i = 0; i < 4; ++i) p.out(i) = matrices[i];
}

// Adding zero turns -0 into 0, since the sign of an empty sum is not specified.
__device__ uint32_t sum_bits(float sum) { return __float_as_uint(sum + 0.0f); }

template <DType T>
__global__ void mma_probe(const Probe p) {
  const uint32_t a[4] = {p.weights<T>(0), p.weights<T>(1), p.weights<T>(2), p.weights<T>(3)};
  float d[4] = {};
  ptx::mma<T>(d, a, p.integers<T>(4), p.integers<T>(5));
  ptx::mma<T>(d, a, p.integers<T>(6), p.integers<T>(7));
  for (int i = 0; i < 4; ++i) p.out(i) = sum_bits(d[i]);
}

// Integers, with noise in the bits that are to be ignored.
__global__ void mma_tf32_probe(const Probe p) {
  const auto number = [&](int i) {
    return __float_as_uint(int(p.in(i) & 15) * 2 - 15) | p.in(i) >> 19;
  };
  const uint32_t a[4] = {number(0), number(1), number(2), number(3)};
  float d[4] = {};
  ptx::mma_tf32(d, a, number(4), number(5));
  ptx::mma_tf32(d, a, number(6), number(7));
  for (int i = 0; i < 4; ++i) p.out(i) = sum_bits(d[i]);
}

__global__ void cluster_probe(const Probe p) {
  uint32_t* words = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  words[threadIdx.x] = p.in(blockIdx.x);
  ptx::sync_cluster();
  p.out(blockIdx.x) = *ptx::in_block(words + p.in(2) % kThreads, 1 - blockIdx.x);
  ptx::sync_cluster();
}

// Whichever of two blocks counts last reads what the other wrote. The count carries into the high
// word.
__global__ void atomics_probe(const Probe p) {
  if (threadIdx.x != 0) return;
  uint64_t* words = reinterpret_cast<uint64_t*>(p.output);
  const uint64_t start = uint64_t{p.in(0)} << 32 | 0xffffffff;
  ptx::swap_if_equal(words, 0, start);
  words[1 + blockIdx.x] = p.in(1 + blockIdx.x);
  if (ptx::count_in_order(words) != start + 1) return;
  words[3] = words[1] * words[2] + ptx::load_current(words);
}

// The box hangs over the last row and the last column.
__global__ void copy_box_probe(const __grid_constant__ Probe p) {
  uint32_t* box = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  uint64_t* barrier = reinterpret_cast<uint64_t*>(ptx::shared_memory() + kBoxBytes);
  if (threadIdx.x == 0) {
    ptx::init_barrier(barrier, 1);
    ptx::fence_for_async_units();
    ptx::arrive_expecting(barrier, kBoxBytes);
    ptx::copy_box(box, &p.map, barrier, 16, 1, 0, 1);
  }
  ptx::sync_block();
  ptx::wait_for_phase(barrier, 0);
  for (int i = 0; i < 8; ++i) p.out(i) = box[threadIdx.x * 8 + i];
}

template <DType T>
__global__ void wgmma_probe(const Probe p) {
  uint32_t* b = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  for (int i = 0; i < 8; ++i) b[threadIdx.x * 8 + i] = p.integers<T>(8 + i);
  ptx::fence_for_async_units();
  ptx::sync_block();
  uint32_t a[4] = {p.weights<T>(0), p.weights<T>(1), p.weights<T>(2), p.weights<T>(3)};
  float d[kBoxRows / 8][4] = {};
  ptx::pin(a);
  ptx::pin(d);
  ptx::fence_wgmma();
  ptx::wgmma<T>(d, a, {b});
  ptx::wgmma<T>(d, a, {b, 96});
  ptx::commit_wgmma();
  ptx::wait_for_wgmma<0>();
  ptx::pin(d);
  for (int i = 0; i < 16; ++i) p.out(i) = sum_bits(d[i / 4][i % 4]);
}

// A tile of 128 rows, which the operands below share.
template <DType T>
__device__ const uint8_t* integer_tile(const Probe& p) {
  uint32_t* words = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  for (int i = 0; i < 32; ++i) {
    const uint32_t bits = p.in(i / 2) >> 16 * (i % 2);
    words[threadIdx.x * 32 + i] = ptx::round_pair<T>(int(bits & 15) - 8, int(bits >> 4 & 15) - 8);
  }
  ptx::fence_for_async_units();
  ptx::sync_block();
  return ptx::shared_memory();
}

template <int Tiles>
__device__ void write_sums(const Probe& p, float (&d)[Tiles][4]) {
  ptx::commit_wgmma();
  ptx::wait_for_wgmma<0>();
  ptx::pin(d);
#pragma unroll
  for (int i = 0; i < 4 * Tiles; ++i)
    p.out(i % 16) = p.out(i % 16) * 31 + sum_bits(d[i / 4][i % 4]);
}

template <DType T, int Tiles>
__global__ void wgmma_shared_probe(const Probe p) {
  const uint8_t* tile = integer_tile<T>(p);
  float d[Tiles][4] = {{1, 2, 3, 4}};
  ptx::pin(d);
  ptx::fence_wgmma();
  ptx::wgmma_shared<T, false>(d, {tile, 32}, {tile});
  ptx::wgmma_shared<T, true>(d, {tile, 64 * kSwizzledRowBytes}, {tile, 96});
  write_sums(p, d);
}

template <DType T>
__global__ void wgmma_transposed_probe(const Probe p) {
  const uint8_t* tile = integer_tile<T>(p);
  uint32_t a[4] = {p.integers<T>(0), p.integers<T>(1), p.integers<T>(2), p.integers<T>(3)};
  float d[8][4] = {};
  ptx::pin(a);
  ptx::pin(d);
  ptx::fence_wgmma();
  ptx::wgmma_transposed<T>(d, a, {tile});
  ptx::wgmma_transposed<T>(d, a, {tile, 48 * kSwizzledRowBytes});
  write_sums(p, d);
}

// Registers are dealt out anew only in a kernel that is given a known number at its launch.
__global__ void __launch_bounds__(3 * kThreads, 1) registers_probe(const Probe p) {
  if (threadIdx.x >= kThreads) return ptx::give_up_registers<40>();
  const uint32_t kept = p.in(0);
  ptx::take_registers<232>();
  p.out(0) = kept + p.in(1);
}

void launch_registers_probe(const Queue& queue, const Grid&, const Probe& probe) {
  launch<registers_probe>(queue, {1, 3 * kThreads}, probe);
}

struct Entry {
  std::string_view name;
  Level level;
  int blocks;
  void (*launch)(const Queue&, const Grid&, const Probe&);
};

const Entry kEntries[] = {
    {"permute", Level::sm75, 1, launch<permute_probe, Probe>},
    {"convert", Level::sm75, 1, launch<convert_probe, Probe>},
    {"multiply_bf16x2", Level::sm80, 1, launch<multiply_probe, Probe>},
    {"load_matrices", Level::sm75, 1, launch<load_matrices_probe, Probe>},
    {"bits", Level::sm75, 1, launch<bits_probe, Probe>},
    {"subtract_f16", Level::sm75, 1, launch<subtract_probe<DType::f16>, Probe>},
    {"subtract_bf16", Level::sm80, 1, launch<subtract_probe<DType::bf16>, Probe>},
    {"approximations", Level::sm75, 1, launch<approximations_probe, Probe>},
    {"transpose", Level::sm75, 1, launch<transpose_probe, Probe>},
    {"mma_f16", Level::sm75, 1, launch<mma_probe<DType::f16>, Probe>},
    {"mma_bf16", Level::sm80, 1, launch<mma_probe<DType::bf16>, Probe>},
    {"atomics", Level::sm75, 2, launch<atomics_probe, Probe>},
    {"cluster", Level::sm90, 2, launch<cluster_probe, Probe>},
    {"multiply_add_f16", Level::sm75, 1, launch<multiply_add_probe<DType::f16>, Probe>},
    {"multiply_add_bf16", Level::sm80, 1, launch<multiply_add_probe<DType::bf16>, Probe>},
    {"lanes", Level::sm75, 1, launch<lanes_probe, Probe>},
    {"mma_tf32", Level::sm80, 1, launch<mma_tf32_probe, Probe>},
    {"copy_box_4d", Level::sm90a, 1, launch<copy_box_probe, Probe>},
    {"registers", Level::sm90a, 1, launch_registers_probe},
    {"wgmma_shared_f16", Level::sm90a, 1, launch<wgmma_shared_probe<DType::f16, 10>, Probe>},
    {"wgmma_shared_bf16", Level::sm90a, 1, launch<wgmma_shared_probe<DType::bf16, 16>, Probe>},
    {"wgmma_transposed_f16", Level::sm90a, 1, launch<wgmma_transposed_probe<DType::f16>, Probe>},
    {"wgmma_transposed_bf16", Level::sm90a, 1, launch<wgmma_transposed_probe<DType::bf16>, Probe>},
    {"wgmma_f16", Level::sm90a, 1, launch<wgmma_probe<DType::f16>, Probe>},
    {"wgmma_bf16", Level::sm90a, 1, launch<wgmma_probe<DType::bf16>, Probe>},
};

}  // namespace

bool run_probe(const Queue& queue, std::string_view name, const uint32_t* input, uint32_t* output) {
  for (const Entry& entry : kEntries) {
    if (entry.name != name) continue;
    if (queue.device.level < entry.level) return false;
    Probe probe{{}, input, output};
    if (entry.name == "copy_box_4d") {
      probe.map = make_tensor_map(
          {input, 240, {8, 256}, {2, 2048}, {2, 4096}, kBoxRows, kSwizzledRowBytes, true});
    }
    entry.launch(queue,
                 {entry.blocks, kThreads, kThreads * kSwizzledRowBytes,
                  entry.level >= Level::sm90 ? entry.blocks : 1},
                 probe);
    return true;
  }
  throw std::runtime_error("no probe is called " + std::string(name));
}

}  // namespace tq::cuda
