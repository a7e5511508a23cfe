// Stands in for csrc/cuda/ptx.cuh, which says what each primitive does. These are written from
// the PTX ISA manual, in sync.cpp, copies.cpp, arithmetic.cpp and matrices.cpp.
#pragma once

#include <cuda_runtime.h>

#include "common/dtype.h"

#define TQ_DEVICE_ASSERT(condition, message) simt::require(condition, "assertion: " message)

namespace simt {
float widen(tq::DType type, uint16_t bits);
uint32_t subtract_pair(tq::DType type, uint32_t a, uint32_t b);
uint32_t multiply_add_pair(tq::DType type, uint32_t a, uint32_t b, uint32_t c);
uint32_t shuffle(uint32_t value, int lane);
uint16_t round_to(tq::DType type, float value);
void mma(tq::DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);
struct Wgmma {
  tq::DType type;
  int tiles;
  float* d;
  const uint32_t* fragment;  // of A, or else
  const void *a, *b;
  bool transposes_b, adds;
};
void wgmma(const Wgmma& product);
void wait_for_copies(int pending, Site site);
void wait_for_wgmma(int pending, Site site);
void require_level(tq::cuda::Level level);
}  // namespace simt

namespace tq::cuda::ptx {

using simt::Site;

inline Level level() { return simt::settings.device.level; }
inline uint8_t* shared_memory() { return simt::self().block->shared; }

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector);
inline uint32_t permute(uint32_t word, uint32_t selector) { return permute(word, 0, selector); }
inline uint32_t mask_xor(uint32_t word, uint32_t mask, uint32_t bits) {
  return (word & mask) ^ bits;
}
inline uint32_t shift_right(uint32_t low, uint32_t high, int bits) {
  return (uint64_t{high} << 32 | low) >> bits % 32;
}
template <DType T>
uint32_t subtract_pair(uint32_t a, uint32_t b) {
  return simt::subtract_pair(T, a, b);
}
template <DType T>
uint32_t multiply_add_pair(uint32_t a, uint32_t b, uint32_t c) {
  return simt::multiply_add_pair(T, a, b, c);
}
float fast_exp2(float x);
inline float fast_log2(float x) { return std::log2(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
float fast_tanh(float x);
uint32_t multiply_bf16x2(uint32_t a, uint32_t b);
float f16_to_float(uint16_t bits);
template <DType T>
uint32_t round_pair(float low, float high) {
  return simt::round_to(T, low) | uint32_t{simt::round_to(T, high)} << 16;
}

template <class T>
T shuffle(T value, int lane) {
  return std::bit_cast<T>(simt::shuffle(std::bit_cast<uint32_t>(value), lane));
}
template <class T>
T shuffle_xor(T value, int bits) {
  return shuffle(value, simt::self().lane() ^ bits);
}

inline float shuffle_in_four(float value, int lane) {
  return shuffle(value, simt::self().lane() / 4 * 4 + lane % 4);
}
uint32_t ballot(bool is_so);
uint32_t transpose(uint32_t pair);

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
template <class T>
T load_once(const T* global) {
  simt::require(simt::self().may_touch_global, "a read before the earlier kernel has ended");
  return *global;
}

// A fiber is never interrupted.
inline uint64_t load_current(const uint64_t* word) { return load_once(word); }
inline void swap_if_equal(uint64_t* word, uint64_t expected, uint64_t value) {
  if (*word == expected) *word = value;
}
inline uint64_t count_in_order(uint64_t* word) {
  const uint64_t before = (*word)++;
  simt::mark_release();
  return before;
}

void copy_first_bytes_async(void* shared, const void* global, int bytes);
inline void copy_async(void* shared, const void* global, bool present = true) {
  copy_first_bytes_async(shared, global, present ? 16 : 0);
}
void commit_copies();
template <int Pending>
void wait_for_copies(Site site = {}) {
  simt::wait_for_copies(Pending, site);
}
void load_matrices(uint32_t (&m)[4], const void* row);
void load_transposed_matrices(uint32_t (&m)[4], const void* row);
template <DType T>
void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simt::mma(T, d, a, b0, b1);
}
void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

void init_barrier(uint64_t* barrier, int arrivals);
void fence_for_async_units(Site site = {});
void arrive(uint64_t* barrier);
void arrive_expecting(uint64_t* barrier, int bytes);
void wait_for_phase(uint64_t* barrier, int parity, Site site = {});
void copy_box(void* shared, const CUtensorMap* map, uint64_t* barrier, int unit, int row,
              int matrix = 0, int stack = 0);
template <int Count>
void give_up_registers() {
  simt::require_level(Level::sm90a);
}
template <int Count>
void take_registers() {
  simt::require_level(Level::sm90a);
}

template <class T>
void pin(T&) {}
template <class T>
void forget(T& values) {
  std::memset(&values, simt::kPoison, sizeof values);
}
void fence_wgmma(Site site = {});
void commit_wgmma();
template <int Pending>
void wait_for_wgmma(Site site = {}) {
  simt::wait_for_wgmma(Pending, site);
}
struct Operand {
  const void* tile;
  int offset = 0;

  const void* first() const { return static_cast<const char*>(tile) + offset; }
};
template <DType T, int Tiles>
void wgmma(float (&d)[Tiles][4], const uint32_t (&a)[4], Operand b) {
  simt::wgmma({T, Tiles, d[0], a, nullptr, b.first(), false, true});
}
template <DType T>
void wgmma_transposed(float (&d)[8][4], const uint32_t (&a)[4], Operand b) {
  simt::wgmma({T, 8, d[0], a, nullptr, b.first(), true, true});
}
template <DType T, bool Adds, int Tiles>
void wgmma_shared(float (&d)[Tiles][4], Operand a, Operand b) {
  simt::wgmma({T, Tiles, d[0], nullptr, a.first(), b.first(), false, Adds});
}

}  // namespace tq::cuda::ptx
