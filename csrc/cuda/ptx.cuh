// All inline PTX, and all that differs between GPU generations. test/simt replaces this header
// to run the kernels on a CPU. Fragment layouts are those of the PTX ISA manual.
#pragma once

#include <cuda.h>

#undef NDEBUG  // assertions guard memory
#include <cassert>
#include <cstdint>

#include "common/dtype.h"
#include "cuda/device.h"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TQ_LEVEL sm90a
#elif __CUDA_ARCH__ >= 900
#define TQ_LEVEL sm90
#elif __CUDA_ARCH__ >= 800
#define TQ_LEVEL sm80
#else
#define TQ_LEVEL sm75
#endif

#define TQ_PTX __device__ __forceinline__

// For an index that the host cannot check without waiting. It ends the CUDA context, as torch's do.
#define TQ_DEVICE_ASSERT(condition, message) assert((condition) && message)

namespace tq::cuda::ptx {

// Planning never launches what this level lacks, so such instructions compile to nothing.
__host__ __device__ constexpr Level level() { return Level::TQ_LEVEL; }

TQ_PTX uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

TQ_PTX uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// ---- Arithmetic

// Each nibble of `selector` picks a byte of `word`; with 8 added, that byte's sign, eight times.
TQ_PTX uint32_t permute(uint32_t word, uint32_t selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// The same, where 4 to 7 pick the bytes of `high`. Only the selector's low half is read.
TQ_PTX uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// (word & mask) ^ bits. Given two constants, the compiler would spend two instructions on it.
TQ_PTX uint32_t mask_xor(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// The low word of the two, shifted by less than 32 bits.
TQ_PTX uint32_t shift_right(uint32_t low, uint32_t high, int bits) {
  return __funnelshift_r(low, high, bits);
}

// a - b, for two values of the 16-bit type T at once.
template <DType T>
TQ_PTX uint32_t subtract_pair(uint32_t a, uint32_t b) {
  if constexpr (T == DType::f16) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (level() >= Level::sm80) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80u));
  }
  return a;
}

// a * b + c likewise, rounded once.
template <DType T>
TQ_PTX uint32_t multiply_add_pair(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (T == DType::f16) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else if constexpr (level() >= Level::sm80) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// Within 2 units in the last place. Subnormal results are zero.
TQ_PTX float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22, absolutely for x near 1 and otherwise relatively.
TQ_PTX float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within a unit in the last place.
TQ_PTX float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-11, relatively.
TQ_PTX float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two products at once. Subnormals are kept.
TQ_PTX uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  if constexpr (level() >= Level::sm80) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
  }
  return a;
}

TQ_PTX float f16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two values rounded to nearest even in the 16-bit type T.
template <DType T>
TQ_PTX uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (level() >= Level::sm80 && T == DType::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else if constexpr (T == DType::bf16) {
    const auto round = [](float value) {
      const uint32_t bits = __float_as_uint(value);
      return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
    };
    pair = round(low) | round(high) << 16;
  } else {
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  }
  return pair;
}

// ---- Between the lanes of a warp, all of which must take part

template <class T>
TQ_PTX T shuffle(T value, int lane) {
  return __shfl_sync(0xffffffff, value, lane);
}

template <class T>
TQ_PTX T shuffle_xor(T value, int bits) {
  return __shfl_xor_sync(0xffffffff, value, bits);
}

// From that lane of this one's run of four.
TQ_PTX float shuffle_in_four(float value, int lane) {
  return __shfl_sync(0xffffffff, value, lane, 4);
}

// A bit for each lane.
TQ_PTX uint32_t ballot(bool is_so) { return __ballot_sync(0xffffffff, is_so); }

// Of an 8x8 matrix of 16-bit values, where lane 4g + t has row g at columns 2t and 2t + 1.
TQ_PTX uint32_t transpose(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// ---- Barriers and launch order

TQ_PTX void sync_warp() { __syncwarp(); }
TQ_PTX void sync_block() { __syncthreads(); }

TQ_PTX void sync_cluster() {
  if constexpr (level() >= Level::sm90) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

// The same place in the shared memory of the cluster's block `rank`.
template <class T>
TQ_PTX T* in_block(T* pointer, int rank) {
  if constexpr (level() >= Level::sm90) asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

TQ_PTX void wait_for_earlier_kernels() {
  if constexpr (level() >= Level::sm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

TQ_PTX void let_next_kernel_start() {
  if constexpr (level() >= Level::sm90) asm volatile("griddepcontrol.launch_dependents;");
}

// A hint, so it is safe even while an earlier kernel writes there. Both are multiples of 16.
TQ_PTX void prefetch_to_l2(const void* global, int bytes) {
  if constexpr (level() >= Level::sm90) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
  }
}

// A load of global memory that will not be read again, so the caches drop it first.
template <class T>
TQ_PTX T load_once(const T* global) {
  return __ldcs(global);
}

// ---- A word of global memory that other blocks change meanwhile

TQ_PTX uint64_t load_current(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

TQ_PTX void swap_if_equal(uint64_t* word, uint64_t expected, uint64_t value) {
  asm volatile("atom.relaxed.gpu.cas.b64 %0, [%1], %0, %2;"
               : "+l"(expected)
               : "l"(word), "l"(value)
               : "memory");
}

// Adds one, and gives the value before. It releases and acquires: what a block wrote before a
// barrier and then this, another block sees after its own later count and then a barrier.
TQ_PTX uint64_t count_in_order(uint64_t* word) {
  uint64_t before;
  asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(word) : "memory");
  return before;
}

// ---- cp.async, ldmatrix and mma.sync

// Starts copying 16 bytes or, if not `present`, zeros: `global` is then not read, and may be any
// aligned address. On sm75 the copy is done at once.
TQ_PTX void copy_async(void* shared, const void* global, bool present = true) {
  if constexpr (level() >= Level::sm80) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(present ? 16 : 0)
                 : "memory");
  } else {
    *static_cast<uint4*>(shared) = present ? *static_cast<const uint4*>(global) : uint4{};
  }
}

// The same for the first `bytes` of the 16. The others are not read, and arrive as zeros.
TQ_PTX void copy_first_bytes_async(void* shared, const void* global, int bytes) {
  if constexpr (level() >= Level::sm80) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes)
                 : "memory");
  } else {
    copy_async(shared, global, bytes == 16);
#pragma unroll 1
    for (int i = 0; i < bytes % 16; ++i)
      static_cast<char*>(shared)[i] = static_cast<const char*>(global)[i];
  }
}

TQ_PTX void commit_copies() {
  if constexpr (level() >= Level::sm80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `Pending` of this thread's committed groups are in flight.
template <int Pending>
TQ_PTX void wait_for_copies() {
  if constexpr (level() >= Level::sm80) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
  }
}

// Four 8x8 matrices of 16-bit values; lane 8m + r names row r of matrix m.
TQ_PTX void load_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix transposed.
TQ_PTX void load_transposed_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"(shared_address(row))
               : "memory");
}

#define TQ_SUMS(d) "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define TQ_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : TQ_SUMS(d)                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d (16x8) += a (16x16) b (16x8).
template <DType T>
TQ_PTX void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (level() >= Level::sm80 && T == DType::bf16) {
    TQ_MMA("bf16");
  } else if constexpr (level() >= Level::sm80) {
    TQ_MMA("f16");
  } else if constexpr (T == DType::f16) {
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : TQ_SUMS(d)
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
  }
}

// d (16x8) += a (16x8) b (8x8), from the top 19 bits of FP32 numbers. Lane 4g + t has a at (g, t),
// (g + 8, t), (g, t + 4) and (g + 8, t + 4), and b at (t, g) and (t + 4, g).
TQ_PTX void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (level() >= Level::sm80) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : TQ_SUMS(d)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace tq::cuda::ptx

#include "cuda/ptx_hopper.cuh"
