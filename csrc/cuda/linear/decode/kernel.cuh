// The decode kernel: up to eight tokens, by weights in any formats, in one launch.
//
// It is bound by memory, so it is built to keep loads in flight and to spend few instructions. A
// block stages x in shared memory once, and takes whole strips, so no other block adds to its sums.
// Its warps then go their own ways, with no barrier: each loads a step of weights straight to
// registers, and multiplies. Each run of steps branches to the loop of its format, so formats mix
// with no kernel for each pairing.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/linear/decode/epilogue.cuh"
#include "cuda/linear/decode/fpx_step.cuh"
#include "cuda/linear/decode/ggml_step.cuh"
#include "cuda/linear/decode/prefetch.cuh"

namespace tq::cuda::decode {

template <class Step>
__device__ void multiply_steps(float (&sums)[4], const Product& p, const Run& run, RunTiles tiles,
                               int tokens, Prefetcher& prefetcher) {
  constexpr TileBytes bytes = Step::kBytes;
  const fpx::Decoder decoder = run.decoder;
  Step step(lane_index());
  const uint8_t* x = step.x_of(p, tokens) + run.first * kStepXBytes;
#pragma unroll 1
  for (; tiles.count > 0; tiles.count -= kStepTiles) {
    step.load(tiles.bodies, tiles.headers,
              (Step::kIsWhole ? kStepTiles : min(tiles.count, kStepTiles)) - 1);
    prefetcher.keep_ahead(kStepTiles * bytes.stored());
    ptx::sync_warp();  // or ptxas would put each load just before its use, and wait for each
    step.multiply(sums, x, decoder);
    tiles.bodies += kStepTiles * bytes.body, tiles.headers += bytes.header, x += kStepXBytes;
  }
  Step::finish(sums);
}

#define TQ_ASSERT(name, e, m) static_assert(1 + e + m >= 3 && 1 + e + m <= 7, "add a case below");
TQ_FPX_FORMATS(TQ_ASSERT)
#undef TQ_ASSERT

// Calls f with a null pointer to the format's kind of step.
template <DType T, bool OneToken, class F>
__device__ __forceinline__ void with_step_of(const Run& run, F f) {
  switch (run.format) {
#define TQ_CASE(name)  \
  case FormatId::name: \
    return f(static_cast<GgmlStep<FormatId::name, T, OneToken>*>(nullptr));
    TQ_CUDA_FORMATS(TQ_CASE)
#undef TQ_CASE
    default:
      break;
  }
  switch (run.bytes.body) {
#define TQ_CASE(bits)        \
  case fpx_tile_bytes(bits): \
    return f(static_cast<FpxStep<bits, T>*>(nullptr));
    TQ_CASE(3) TQ_CASE(4) TQ_CASE(5) TQ_CASE(6) TQ_CASE(7)
#undef TQ_CASE
  }
}

template <DType T, bool OneToken>
__device__ __forceinline__ void multiply_panel(const Product& p, int panel) {
  const auto tokens = [] { return OneToken ? 1 : notes().warps[warp_index()].group.count; };
  Prefetcher prefetcher;
#pragma unroll 1
  for (int index = 0; index < notes().warps[warp_index()].runs; ++index) {
    const Run& run = notes().runs[warp_index()][index];
    const RunTiles tiles(p, run, panel);
    prefetcher.begin(run, tiles, panel == 0 && index == 0);
    float sums[4] = {};
    with_step_of<T, OneToken>(run, [&]<class Step>(Step*) {
      multiply_steps<Step>(sums, p, run, tiles, tokens(), prefetcher);
    });
    const unsigned lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = lane % 4 * 2 + i;
      if (token >= tokens()) break;
      float2& rows = reinterpret_cast<float2*>(
          sums_of(p, notes().runs[warp_index()][index].sums, token))[lane / 4];
      const float2 before = panel > 0 ? rows : float2{};
      rows = {before.x + sums[i], before.y + sums[2 + i]};
    }
  }
  ptx::let_next_kernel_start();
}

template <DType T, bool OneToken>
__global__ void __launch_bounds__(kThreads, resident_at(ptx::level()))
    decode_kernel(const __grid_constant__ Product p) {
  if (T == DType::bf16 && ptx::level() < Level::sm80) return;
  const Share share(p);
  if (threadIdx.x < share.strips()) share.note_strip(threadIdx.x);
  if (OneToken && threadIdx.x == 0) notes().zeros = {};
  RowTerms terms(p, share);
  Group group{0, 0, p.tokens};
  if (p.routes.ids) {
    ptx::wait_for_earlier_kernels();  // which may be choosing the experts
    group = p.routes.group(blockIdx.x / p.plan.blocks);
    if (group.count == 0) return;
  }
  if (OneToken) group.count = 1;
  const int run_count = share.note_runs(group.expert);
  const Run* runs = notes().runs[share.warp()];
  if (run_count > 0) Prefetcher().begin(runs[0], RunTiles(p, runs[0], 0), false);
  if (threadIdx.x == 0 && p.norm.weight) ptx::prefetch_to_l2(p.norm.weight, 2 * p.x.columns);
  if (!p.routes.ids) ptx::wait_for_earlier_kernels();

  terms.load(p, group.expert);
  const float scale = Staging<T>(p, group, share.warp()).measure();
  Staging<T>(p, group, share.warp()).stage(0, scale);
  terms.note();
  if (lane_index() == 0) notes().warps[share.warp()] = {group, run_count, share.units(), scale};
#pragma unroll 1
  for (int panel = 0; panel < p.plan.panels; ++panel) {
    if (panel > 0) {
      const auto& mine = notes().warps[warp_index()];
      Staging<T>(p, mine.group, warp_index()).stage(panel, mine.x_scale);
    }
    ptx::sync_block();  // x is whole
    multiply_panel<T, OneToken>(p, panel);
    ptx::sync_block();  // the sums are whole, and x is no longer read
  }
  write_results(p, notes().warps[0].group, notes().warps[0].units);
}

template <DType T>
void launch_kernel(const Queue& queue, const Product& p) {
  const Grid grid{.blocks = int64_t{p.plan.blocks} * p.routes.groups_or_one(),
                  .threads = kThreads,
                  .shared_bytes = shared_bytes(p),
                  .starts_early = true};
  if (p.tokens == 1) return launch<decode_kernel<T, true>>(queue, grid, p);
  launch<decode_kernel<T, false>>(queue, grid, p);
}

}  // namespace tq::cuda::decode
