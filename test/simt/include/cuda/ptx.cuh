// Stands in for csrc/cuda/ptx.cuh, which says what each primitive does. These are written from
// the PTX ISA manual, in sync.cpp, copies.cpp and arithmetic.cpp.
#pragma once

#include <cuda_runtime.h>

#include "common/dtype.h"

namespace simt {
uint16_t round_to(tq::DType type, float value);
void mma(tq::DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);
void wgmma(tq::DType type, int tiles, float* d, const uint32_t* a, const void* b);
void wait_for_copies(int pending, Site site);
void wait_for_wgmma(int pending, Site site);
void require_level(tq::cuda::Level level);
}  // namespace simt

namespace tq::cuda::ptx {

using simt::Site;

inline Level level() { return simt::settings.device.level; }
inline uint8_t* shared_memory() { return simt::self().block->shared; }

uint32_t permute(uint32_t word, uint32_t selector);
uint32_t multiply_bf16x2(uint32_t a, uint32_t b);
float f16_to_float(uint16_t bits);
template <DType T>
uint32_t round_pair(float low, float high) {
  return simt::round_to(T, low) | uint32_t{simt::round_to(T, high)} << 16;
}

void sync_warp();
void sync_block(Site site = {});
void sync_cluster(Site site = {});
template <class T>
T* in_block(T* pointer, int rank) {
  simt::require_shared(pointer, sizeof(T), alignof(T));
  const ptrdiff_t offset = reinterpret_cast<const uint8_t*>(pointer) - shared_memory();
  return reinterpret_cast<T*>(simt::cluster_block(rank).shared + offset);
}
void wait_for_earlier_kernels(Site site = {});
inline void let_next_kernel_start() {}
void prefetch_to_l2(const void* global, int bytes);

void copy_async(void* shared, const void* global, bool present = true);
void commit_copies();
template <int Pending>
void wait_for_copies(Site site = {}) {
  simt::wait_for_copies(Pending, site);
}
void load_matrices(uint32_t (&m)[4], const void* row);
template <DType T>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simt::mma(T, d, a, b0, b1);
}

void init_barrier(uint64_t* barrier, int arrivals);
void fence_for_async_units(Site site = {});
void arrive(uint64_t* barrier);
void arrive_expecting(uint64_t* barrier, int bytes);
void wait_for_phase(uint64_t* barrier, int parity, Site site = {});
void copy_box(void* shared, const CUtensorMap* map, int row, int word, uint64_t* barrier);

template <class T>
void pin(T&) {}
void fence_wgmma(Site site = {});
void commit_wgmma();
template <int Pending>
void wait_for_wgmma(Site site = {}) {
  simt::wait_for_wgmma(Pending, site);
}
template <DType T, int Tiles>
void wgmma(float (&d)[Tiles][4], const uint32_t (&a)[4], const void* b) {
  simt::wgmma(T, Tiles, d[0], a, b);
}

}  // namespace tq::cuda::ptx
