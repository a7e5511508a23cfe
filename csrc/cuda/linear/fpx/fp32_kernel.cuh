// FPx matmul for FP32 activations, on the FMA units: tensor cores would round x.
//
// A block takes 32 rows and 8 tokens. Its warps split K, and each lane multiplies the codes that
// it holds, so a row's sum is spread over 4 lanes of 8 warps until the end.
#pragma once

#include "cuda/linear/epilogue.cuh"

namespace tq::cuda::fpx::fp32 {

inline constexpr int kTokens = kFp32Tokens;
inline constexpr int kTiles = 2;
inline constexpr int kRows = kTiles * kTileRows;
inline constexpr int kWarps = 8;
inline constexpr int kThreads = kWarps * kWarpSize;
inline constexpr int kParts = kWarps * 4;
static_assert(kThreads == kTokens * kRows, "each thread finishes one sum");

using Sums = float[kTokens][kTiles][2];
using SharedSums = float[kParts][kTokens * kRows + 1];

template <int Bits>
__device__ void multiply_tiles(Sums& sums, const Matmul& m, const Work& work, int column_tile) {
  const int lane = threadIdx.x % kWarpSize;
  LaneCodes<Bits> codes[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    codes[tile].load(work.strip(m, tile) + int64_t{column_tile} * fpx_tile_bytes(Bits), lane);
  }
  uint32_t first_row = work.first_x_row;
  ptx::pin(first_row);  // or the addresses of all tokens are kept from tile to tile, and spilled
#pragma unroll
  for (int word = 0; word < kLaneWords; ++word) {
    const int64_t offset = int64_t{4} * (column_tile * kTileColumns + code_column(lane, word, 0));
    float2 weights[kTiles * 2];
#pragma unroll
    for (int i = 0; i < kTiles * 2; ++i)
      weights[i] = m.decoder.values(codes[i / 2].words[word], i % 2);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const uint8_t* source = m.x + (first_row + token) * m.x_row_bytes + offset;
      const bool present = token < work.tokens && offset < m.x_row_bytes;
      const float2 x = present ? *reinterpret_cast<const float2*>(source) : float2{};
#pragma unroll
      for (int i = 0; i < kTiles * 2; ++i) {
        float& sum = sums[token][i / 2][i % 2];
        sum = fmaf(weights[i].y, x.y, fmaf(weights[i].x, x.x, sum));
      }
    }
  }
}

template <int Bits>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Matmul m) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const Work work(m, kTokens, kTiles, fpx_tile_bytes(Bits));
  if (work.tokens == 0) return;
  Sums sums = {};
  for (int column_tile = warp; column_tile < m.column_tiles; column_tile += kWarps) {
    multiply_tiles<Bits>(sums, m, work, column_tile);
  }

  SharedSums& shared = *reinterpret_cast<SharedSums*>(ptx::shared_memory());
#pragma unroll
  for (int token = 0; token < kTokens; ++token) {
#pragma unroll
    for (int i = 0; i < kTiles * 2; ++i) {
      const int row = i / 2 * kTileRows + code_row(lane, i % 2 * 2);
      shared[warp * 4 + lane % 4][token * kRows + row] = sums[token][i / 2][i % 2];
    }
  }
  ptx::sync_block();

  const int token = threadIdx.x / kRows,
            row = work.first_row_tile * kTileRows + threadIdx.x % kRows;
  if (token >= work.tokens || row >= m.rows) return;
  float sum = 0;
  for (int part = 0; part < kParts; ++part) sum += shared[part][threadIdx.x];
  if (m.partials) {
    *m.partial(0, work.first_token + token, row) = sum;
    return;
  }
  RowFinish<DType::f32> finish;
  finish.load(m, row);
  static_cast<float*>(m.y)[int64_t{work.first_token + token} * m.y_stride + row] = finish(sum);
}

}  // namespace tq::cuda::fpx::fp32
