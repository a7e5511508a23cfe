// Steps on whole rows: the end of the softmax, storing keys and values, and their rotation.
#pragma once

#include "cpu/attention/kernels/softmax.h"
#include "cpu/quantize/kernels/encode_blocks.h"

namespace tq::TQ_ISA::attention {

inline void write_floats(const float* x, int count, DType dtype, void* out) {
  with_dtype(dtype, [=]<DType kType> {
    for_each_vector(count, [=](int64_t i, int lanes) TQ_INLINE_LAMBDA {
      store_floats<kType>(static_cast<char*>(out) + i * kSize<kType>, load_floats(x + i, lanes),
                          lanes);
    });
  });
}

inline float merge(const cpu::attention::Merge& job) {
  const auto partial = [&](int64_t i) TQ_INLINE_LAMBDA {
    return reinterpret_cast<const Partial*>(job.partials + i * job.stride);
  };
  float maximum = job.sink;
  for (int64_t i = 0; i < job.count; ++i) maximum = max(partial(i)->maximum, maximum);
  const F32 base = usable(splat(maximum));
  float total = weight_of(splat(job.sink), base)[0];
  F32 sums[kMaxHeadDim / kLanes];
  const int vectors = round_up(job.dim, kLanes) / kLanes;
  for (int64_t i = 0; i < job.count; ++i) {
    const F32 weight = weight_of(splat(partial(i)->maximum), base);
    const F32* own = reinterpret_cast<const F32*>(partial(i) + 1);
    total += weight[0] * partial(i)->total;
    for (int v = 0; v < vectors; ++v) sums[v] = fma(own[v], weight, i ? sums[v] : F32{});
  }
  if (total != 0) {
    for (int v = 0; v < vectors; ++v) sums[v] /= total;
  }
  write_floats(reinterpret_cast<const float*>(sums), job.dim, job.dtype, job.output);
  return base[0] + __builtin_logf(total);
}

// An infinity stays one. A number that the cast would make one becomes NaN, which no cap hides.
inline void encode_floats(DType dtype, float* x, int count, float limit, uint8_t* out) {
  for_each_vector(count, [=](int64_t i, int lanes) TQ_INLINE_LAMBDA {
    const F32 v = load_floats(x + i, lanes), size = magnitude(v);
    store_floats(x + i, ((size > limit) & (size < kInfinity)) ? __builtin_nanf("") : v, lanes);
  });
  write_floats(x, count, dtype, out);
}

// A block that does not fit is encoded as zeros, and then given a NaN for its scale.
inline void encode_quantized(const KvFormat& format, float* x, int count, float limit,
                             uint8_t* out) {
  constexpr uint16_t kHalfNan = 0x7e00;
  constexpr int kRun = 64;
  for (int first = 0; first < count / kKvBlock; first += kRun) {
    const int blocks = min(count / kKvBlock - first, kRun);
    bool is_bad[kRun];
    for (int b = 0; b < blocks; ++b) {
      float* block = x + (first + b) * kKvBlock;
      I32 bad{};
      for (int i = 0; i < kKvBlock; i += kLanes) bad |= ~(magnitude(load<F32>(block + i)) <= limit);
      is_bad[b] = any(bad);
      if (is_bad[b]) __builtin_memset(block, 0, kKvBlock * sizeof(float));
    }
    encode_blocks(format.blocks, x + first * kKvBlock, blocks, out + first * format.block_bytes);
    for (int b = 0; b < blocks; ++b) {
      if (is_bad[b]) store(out + (first + b) * format.block_bytes, kHalfNan);
    }
  }
}

inline void encode(const KvFormat& format, float* x, int count, float limit, uint8_t* out) {
  if (format.is_quantized) return encode_quantized(format, x, count, limit, out);
  encode_floats(format.dtype, x, count, limit, out);
}

// The butterflies (a, b) -> (a + b, a - b) between lanes less than `block` apart.
template <int kDistance = 1>
TQ_INLINE F32 butterflies(F32 v, int block) {
  if constexpr (kDistance < kLanes) {
    if (kDistance < block) {
      const F32 signs = (kLaneIndex & kDistance) != 0 ? splat(-1) : splat(1);
      return butterflies<2 * kDistance>(fma(v, signs, partners<kDistance>(v)), block);
    }
  }
  return v;
}

inline void hadamard(float* x, int dim, int block) {
  const float scale = 1 / __builtin_sqrtf(block);
  for (int i = 0; i < dim; i += kLanes) store(x + i, butterflies(load<F32>(x + i) * scale, block));
  for (int distance = kLanes; distance < block; distance *= 2) {
    for (int start = 0; start < dim; start += 2 * distance) {
      for (float* low = x + start; low < x + start + distance; low += kLanes) {
        const F32 a = load<F32>(low), b = load<F32>(low + distance);
        store(low, a + b);
        store(low + distance, a - b);
      }
    }
  }
}

}  // namespace tq::TQ_ISA::attention
