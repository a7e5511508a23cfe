// The part of ptx.cuh that Hopper alone has: mbarrier, the tensor copy engine and wgmma.
#pragma once

namespace tq::cuda::ptx {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TQ_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define TQ_HOPPER(...) __trap()
#endif

// A phase ends when `arrivals` threads and all expected bytes have arrived.
TQ_PTX void init_barrier(uint64_t* barrier, int arrivals) {
  TQ_HOPPER("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)),
            "r"(arrivals) : "memory");
}

// Shows this thread's writes to shared memory, barriers too, to the copy engine and to wgmma.
TQ_PTX void fence_for_async_units() { TQ_HOPPER("fence.proxy.async.shared::cta;" :: : "memory"); }

TQ_PTX void arrive(uint64_t* barrier) {
  TQ_HOPPER("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

TQ_PTX void arrive_expecting(uint64_t* barrier, int bytes) {
  TQ_HOPPER("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
            "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity; the first is 0.
TQ_PTX void wait_for_phase(uint64_t* barrier, int parity) {
  TQ_HOPPER(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      " @!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity) : "memory");
}

// Starts copying the box with this corner; see tensor_map.cuh. Its bytes arrive at `barrier`.
TQ_PTX void copy_box(void* shared, const CUtensorMap* map, uint64_t* barrier, int unit, int row,
                     int matrix = 0, int stack = 0) {
  TQ_HOPPER(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(shared)),
      "l"(map), "r"(unit), "r"(row), "r"(matrix), "r"(stack),
      "r"(shared_address(barrier)) : "memory");
}

// For all four warps of a warpgroup: each thread goes on with `Count` registers. Those that one
// warpgroup takes, another must give up.
template <int Count>
TQ_PTX void give_up_registers() {
  TQ_HOPPER("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
TQ_PTX void take_registers() {
  TQ_HOPPER("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// Keeps the compiler from moving work on a register across a wgmma fence or wait.
TQ_PTX void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TQ_PTX void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int N>
TQ_PTX void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) pin(values[i]);
}

// Tells the compiler that what these held is no longer needed.
TQ_PTX void forget(float& value) { asm volatile("" : "=f"(value)::"memory"); }
template <class T, int N>
TQ_PTX void forget(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) forget(values[i]);
}

TQ_PTX void fence_wgmma() { TQ_HOPPER("wgmma.fence.sync.aligned;" :: : "memory"); }
TQ_PTX void commit_wgmma() { TQ_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int Pending>
TQ_PTX void wait_for_wgmma() {
  TQ_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// clang-format off
#define TQ_LIST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TQ_LIST_64 TQ_LIST_32 ", %16, %17, %18, %19, %20, %21, %22, %23" \
                              ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TQ_LIST_80 TQ_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TQ_LIST_96 TQ_LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TQ_LIST_128 TQ_LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55" \
                               ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TQ_LIST_160 TQ_LIST_128 ", %64, %65, %66, %67, %68, %69, %70, %71" \
                                ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TQ_FOUR_SUMS(i) TQ_SUMS(d[i]), TQ_SUMS(d[i + 1]), TQ_SUMS(d[i + 2]), TQ_SUMS(d[i + 3])
#define TQ_SUMS_32 TQ_FOUR_SUMS(0)
#define TQ_SUMS_64 TQ_SUMS_32, TQ_FOUR_SUMS(4)
#define TQ_SUMS_80 TQ_SUMS_64, TQ_SUMS(d[8]), TQ_SUMS(d[9])
#define TQ_SUMS_96 TQ_SUMS_64, TQ_FOUR_SUMS(8)
#define TQ_SUMS_128 TQ_SUMS_96, TQ_FOUR_SUMS(12)
#define TQ_SUMS_160 TQ_SUMS_128, TQ_FOUR_SUMS(16)
#define TQ_WGMMA_AS(type, n, rest, ...)                                                    \
  TQ_HOPPER("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
            " {" TQ_LIST_##n "}, " rest ";" : TQ_SUMS_##n : __VA_ARGS__)
#define TQ_WGMMA(n, ...)                                                                   \
  if constexpr (8 * Tiles == n && T == DType::bf16) TQ_WGMMA_AS("bf16", n, __VA_ARGS__);   \
  if constexpr (8 * Tiles == n && T == DType::f16) TQ_WGMMA_AS("f16", n, __VA_ARGS__)
#define TQ_FRAGMENT "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
// clang-format on

// Where an operand would begin, in a swizzled tile (see swizzled_offset), without the swizzle.
// The offset is a constant, and so costs the descriptor one addition.
struct Operand {
  const void* tile;
  int offset = 0;
};

// Of rows of 128 bytes, with 1024 bytes from eight rows to the next. No operand here is wider than
// a row, so the leading offset is never used.
TQ_PTX uint64_t descriptor(const Operand& operand, int leading_offset = 16) {
  constexpr uint64_t kSwizzleAndStride = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
  const uint32_t tile = leading_offset / 16 << 16 | (shared_address(operand.tile) & 0x3ffff) / 16;
  return kSwizzleAndStride | (tile + operand.offset / 16);
}

// Starts d += a b in each of four warps, with mma's fragments and one b for all. b is 16 values of
// each of 8 * Tiles rows. `a` and `d` must be left alone until wait_for_wgmma.
template <DType T, int Tiles>
TQ_PTX void wgmma(float (&d)[Tiles][4], const uint32_t (&a)[4], Operand b) {
  static_assert(Tiles % 4 == 0 && Tiles <= 20);
  TQ_WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, 0", TQ_FRAGMENT, "l"(descriptor(b)));
  TQ_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", TQ_FRAGMENT, "l"(descriptor(b)));
  TQ_WGMMA(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, 0", TQ_FRAGMENT, "l"(descriptor(b)));
  TQ_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 0", TQ_FRAGMENT, "l"(descriptor(b)));
  TQ_WGMMA(160, "{%80, %81, %82, %83}, %84, 1, 1, 1, 0", TQ_FRAGMENT, "l"(descriptor(b)));
}

// The same, where b is 16 whole rows, which are added up: d gets their 64 columns.
template <DType T, int Tiles = 8>
TQ_PTX void wgmma_transposed(float (&d)[Tiles][4], const uint32_t (&a)[4], Operand b) {
  static_assert(Tiles == 8);
  TQ_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1", TQ_FRAGMENT, "l"(descriptor(b, 1024)));
}

// As wgmma, where `a` is 16 values of each of 64 rows of a tile, 16 rows for each warp. Unless it
// `Adds`, what d held is dropped.
template <DType T, bool Adds, int Tiles>
TQ_PTX void wgmma_shared(float (&d)[Tiles][4], Operand a, Operand b) {
  static_assert(Tiles == 10 || Tiles == 16);
  TQ_WGMMA(80, "%40, %41, %42, 1, 1, 0, 0", "l"(descriptor(a)), "l"(descriptor(b)), "n"(+Adds));
  TQ_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(descriptor(a)), "l"(descriptor(b)), "n"(+Adds));
}

}  // namespace tq::cuda::ptx
