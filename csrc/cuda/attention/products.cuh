// One warp's two kinds of product on mma.sync, with tiles in shared memory of padded rows.
//
// In an MMA's result, lane 4g + t holds rows g and g + 8 at columns 2t and 2t + 1. That is also
// how it takes its first operand, so weights go from one product to the next in registers.
#pragma once

#include "cuda/elements.cuh"

namespace tq::cuda::attention {

// An FP32 operand as the part that TF32 keeps, and the rest. Three products of those keep 21 bits.
template <int Count>
struct Tf32Terms {
  uint32_t high[Count], low[Count];

  __device__ explicit Tf32Terms(const uint32_t (&bits)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      high[i] = (bits[i] + 0x1000) & 0xffffe000;
      low[i] = __float_as_uint(__uint_as_float(bits[i]) - __uint_as_float(high[i]));
    }
  }
};

// The tensor cores cut their sums short, so the long ones are kept out of them.
__device__ inline void add_product(float (&d)[4], const Tf32Terms<4>& a, const Tf32Terms<2>& b) {
  float product[4] = {};
  ptx::mma_tf32(product, a.low, b.high[0], b.high[1]);
  ptx::mma_tf32(product, a.high, b.low[0], b.low[1]);
  ptx::mma_tf32(product, a.high, b.high[0], b.high[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] += product[i];
}

// d += the dot products of 16 * Tiles rows from `a` with 8 * Columns rows from `b`.
template <DType T, int RowBytes, int Tiles, int Columns>
__device__ void multiply_rows(float (&d)[Tiles][Columns][4], const uint8_t* a, const uint8_t* b) {
  const unsigned lane = threadIdx.x % kWarpSize;
  a += lane % 16 * RowBytes + lane / 16 * kChunkBytes;
  b += (lane / 16 * 8 + lane % 8) * RowBytes + lane / 8 % 2 * kChunkBytes;
#pragma unroll(T == DType::f32 || RowBytes > 1024 ? 4 : 16)
  for (int byte = 0; byte < RowBytes - kChunkBytes; byte += 32) {
    uint32_t left[Tiles][4];
#pragma unroll
    for (int tile = 0; tile < Tiles; ++tile)
      ptx::load_matrices(left[tile], a + 16 * tile * RowBytes + byte);
#pragma unroll
    for (int column = 0; column < Columns; column += 2) {
      uint32_t right[4];
      ptx::load_matrices(right, b + 8 * column * RowBytes + byte);
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        float (&sums)[4] = d[i / 2][column + i % 2];
        const uint32_t b0 = right[i % 2 * 2], b1 = right[i % 2 * 2 + 1];
        if constexpr (T == DType::f32) {
          add_product(sums, Tf32Terms<4>(left[i / 2]), Tf32Terms<2>({b0, b1}));
        } else {
          ptx::mma<T>(sums, left[i / 2], b0, b1);
        }
      }
    }
  }
}

// Results become the first operand of the next product.
template <DType T, int Tiles, int Columns>
__device__ void narrow(uint32_t (&weights)[Tiles][Columns / 2][4],
                       const float (&d)[Tiles][Columns][4]) {
#pragma unroll
  for (int i = 0; i < 2 * Tiles * Columns; ++i) {
    const int tile = i / (2 * Columns), column = i / 2 % Columns, half = i % 2;
    weights[tile][column / 2][column % 2 * 2 + half] =
        ptx::round_pair<T>(d[tile][column][2 * half], d[tile][column][2 * half + 1]);
  }
}

// sums += weights times 8 * Columns columns of 16 * Steps rows.
template <DType T, int RowBytes, int Tiles, int Columns, int Steps>
__device__ void add_weighted_rows(float (&sums)[Tiles][Columns][4],
                                  const uint32_t (&weights)[Tiles][Steps][4], const uint8_t* rows) {
  const unsigned lane = threadIdx.x % kWarpSize;
  rows += lane % 16 * RowBytes + lane / 16 * kChunkBytes;
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
#pragma unroll
    for (int column = 0; column < Columns; column += 2) {
      uint32_t v[4];
      ptx::load_transposed_matrices(v, rows + 16 * step * RowBytes + column * kChunkBytes);
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        ptx::mma<T>(sums[tile][column], weights[tile][step], v[0], v[1]);
        ptx::mma<T>(sums[tile][column + 1], weights[tile][step], v[2], v[3]);
      }
    }
  }
}

// The same in FP32, with 8 * Steps rows. A lane's rows 2t and 2t + 1 play the MMA's t and t + 4.
template <DType T, int RowBytes, int Columns, int Steps>
__device__ void add_weighted_rows(float (&sums)[1][Columns][4], const float (&weights)[1][Steps][4],
                                  const uint8_t* rows) {
  constexpr int kStride = RowBytes / 4;
  const unsigned lane = threadIdx.x % kWarpSize;
  const uint32_t* mine =
      reinterpret_cast<const uint32_t*>(rows) + lane % 4 * 2 * kStride + lane / 4;
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    const auto bits = [&](int i) { return __float_as_uint(weights[0][step][i]); };
    const Tf32Terms<4> a({bits(0), bits(2), bits(1), bits(3)});
#pragma unroll
    for (int column = 0; column < Columns; ++column) {
      const uint32_t* first = mine + 8 * step * kStride + 8 * column;
      add_product(sums[0][column], a, Tf32Terms<2>({first[0], first[kStride]}));
    }
  }
}

}  // namespace tq::cuda::attention
