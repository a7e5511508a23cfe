// Loops that do nothing but read memory or multiply and add. ceilings.py compiles and times them.
#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Words = long long __attribute__((vector_size(kVectorBytes)));
using Floats = float __attribute__((vector_size(kVectorBytes)));

constexpr int kLineBytes = 64;
constexpr int kChains = 12;  // independent sums: latency times units, within 16 registers

// Makes the compiler forget what it knows of a register, so that it keeps the work on it.
template <class Vector>
void launder(Vector& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#else
  asm volatile("" : "+w"(v));
#endif
}

template <class Vector, class Step>
void run_chains(int64_t steps, int threads, Step step) {
#pragma omp parallel num_threads(threads)
  {
    Vector sums[kChains] = {}, operand = Vector{} + 1;
    for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        launder(operand);
        sum = step(sum, operand);
        launder(sum);
      }
    }
  }
}

}  // namespace

// Each thread reads its share as `streams` sequential runs at once, prefetching `ahead` bytes.
extern "C" void read_memory(const char* data, int64_t bytes, int threads, int streams, int ahead) {
  const int64_t run = bytes / threads / streams / kLineBytes * kLineBytes;
#pragma omp parallel for num_threads(threads)
  for (int thread = 0; thread < threads; ++thread) {
    Words sum{};
    for (int64_t offset = 0; offset < run; offset += kLineBytes) {
      for (int stream = 0; stream < streams; ++stream) {
        const char* line = data + (thread * streams + stream) * run + offset;
        if (ahead) __builtin_prefetch(line + ahead);
        for (int i = 0; i < kLineBytes; i += kVectorBytes) {
          sum |= *reinterpret_cast<const Words*>(line + i);
        }
      }
    }
    launder(sum);
  }
}

// These give the number of multiply-adds that they did.
extern "C" int64_t multiply_add_float(int64_t steps, int threads) {
  run_chains<Floats>(steps, threads, [](Floats sum, Floats v) { return sum + v * v; });
  return steps * threads * kChains * (kVectorBytes / 4);
}

#if defined(__AVX512F__)
// None, on a CPU without the instruction.
extern "C" int64_t multiply_add_bfloat16(int64_t steps, int threads) {
  if (!__builtin_cpu_supports("avx512bf16")) return 0;
  run_chains<Floats>(steps, threads, [](Floats sum, Floats v) {
    asm("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(v));
    return sum;
  });
  return steps * threads * kChains * (kVectorBytes / 2);
}
#endif

#if defined(__AVX2__)
// Without VNNI the sums stay in 16 bits, which a real kernel can do only for a few steps.
extern "C" int64_t multiply_add_int8(int64_t steps, int threads) {
  run_chains<Words>(steps, threads, [](Words sum, Words v) -> Words {
#if defined(__AVX512VNNI__)
    return _mm512_dpbusd_epi32(sum, v, v);
#else
    return _mm256_add_epi16(sum, _mm256_maddubs_epi16(v, v));
#endif
  });
  return steps * threads * kChains * kVectorBytes;
}
#elif defined(__ARM_FEATURE_DOTPROD)
extern "C" int64_t multiply_add_int8(int64_t steps, int threads) {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  constexpr auto step = vmmlaq_s32;
  constexpr int kProducts = 32;
#else
  constexpr auto step = vdotq_s32;
  constexpr int kProducts = 16;
#endif
  run_chains<int32x4_t>(steps, threads, [](int32x4_t sum, int32x4_t v) {
    return step(sum, int8x16_t(v), int8x16_t(v));
  });
  return steps * threads * kChains * kProducts;
}
#endif
