// Matmul on Hopper's wgmma, for more tokens than mma.sync can multiply at memory speed.
//
// The weight is the operand that wgmma takes from registers, in the same fragments as mma.sync's,
// and x is read straight from shared memory. A warp decodes half a step while the tensor cores
// work on the half before. The copy engine fills the ring at the word of one thread.
#pragma once

#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/fragments.cuh"
#include "cuda/tensor_map.cuh"

namespace tq::cuda {

struct WgmmaMatmul {
  CUtensorMap x;
  CUtensorMap bodies[2], headers[2];  // of each part, whose strips are their rows
  Matmul m;

  static WgmmaMatmul of(const Matmul& m, const Tiling& shape) {
    WgmmaMatmul p{.m = m};
    p.x = make_tensor_map({.data = m.x,
                           .row_bytes = m.x_row_bytes,
                           .rows = {m.x_rows, m.x_row_bytes},
                           .box_rows = shape.tokens,
                           .box_bytes = kSwizzledRowBytes,
                           .swizzled = true});
    const auto describe = [&](CUtensorMap(&maps)[2], int box_bytes) {
      const auto map_of = [&](const Part& part) {
        return make_tensor_map({.data = part.packed,
                                .row_bytes = part.strip_bytes,
                                .rows = {part.strips(), part.strip_bytes},
                                .matrices = {m.routes.experts, part.matrix_bytes},
                                .box_rows = shape.box_strips(),
                                .box_bytes = box_bytes});
      };
      maps[0] = map_of(m.parts[0]);
      maps[1] = m.results.is_gated ? map_of(m.parts[1]) : maps[0];
    };
    describe(p.bodies, m.parts[0].bytes.body);
    if (m.parts[0].bytes.header) describe(p.headers, m.parts[0].bytes.header);
    return p;
  }
};

// Step s lies in stage s % stages: its x, and apart from that its boxes of bodies, then of headers.
// Its `filled` barrier counts the bytes that have arrived, and its `drained` barrier the warps that
// are done with it.
template <TileBytes Bytes, Tiling Shape>
struct WgmmaRing {
  static constexpr bool kIsBackward = Shape.use == Use::backward;
  static constexpr int kXBytes = Shape.x_stage_bytes();
  static constexpr int kWeightBytes = Shape.weight_stage_bytes(Bytes);
  static constexpr int kBoxBytes = Shape.box_bytes(Bytes), kBoxStrips = Shape.box_strips();
  static constexpr int kBufferBytes = Shape.buffer_bytes(Bytes, Level::sm90a);
  // Backward, the boxes of bodies are the four columns of one header.
  static constexpr int kHeaderBoxes = kIsBackward ? 1 : Shape.boxes();
  static_assert(!kIsBackward || Shape.boxes() == kTilesInHeader);
  static_assert(Shape.column_warps == 1 && Shape.row_warps % 4 == 0);
  static_assert(kXBytes % 1024 == 0, "the swizzle follows address bits");

  __device__ static unsigned stage(unsigned step) { return step % Shape.stages; }
  __device__ static unsigned parity(unsigned step) { return step / Shape.stages % 2; }
  __device__ static uint8_t* x(int step) { return ptx::shared_memory() + stage(step) * kXBytes; }
  __device__ static uint8_t* body(int step, unsigned index) {
    return ptx::shared_memory() + Shape.stages * kXBytes + stage(step) * kWeightBytes +
           index / kBoxStrips * kBoxBytes + index % kBoxStrips * Bytes.body;
  }
  __device__ static uint8_t* header(int step, unsigned index) {
    return body(step, Shape.row_tiles()) + index % (kHeaderBoxes * kBoxStrips) * Bytes.header;
  }
  __device__ static uint64_t* filled(int step) {
    return reinterpret_cast<uint64_t*>(ptx::shared_memory() + kBufferBytes) + stage(step);
  }
  __device__ static uint64_t* drained(int step) { return filled(step) + Shape.stages; }

  __device__ static void init() {
    for (int step = 0; step < Shape.stages; ++step) {
      ptx::init_barrier(filled(step), 1);
      ptx::init_barrier(drained(step), Shape.row_warps);
    }
    ptx::fence_for_async_units();
  }

  __device__ static void start_copies(const WgmmaMatmul& p, const Work<Shape>& work, int step) {
    constexpr TileBytes bytes = Bytes;
    if (step >= work.steps) return;
    if (step >= Shape.stages) ptx::wait_for_phase(drained(step), parity(step - Shape.stages));
    ptx::arrive_expecting(filled(step), kXBytes + Shape.row_tiles() * bytes.body +
                                            kHeaderBoxes * kBoxStrips * bytes.header);
#pragma unroll
    for (int box = 0; box < Shape.boxes(); ++box) {
      TileIndex tile = work.tile(p.m, box * kBoxStrips);
      if (kIsBackward) tile.strip += kStepStrips * step;
      if (!kIsBackward) tile.column += step;
      ptx::copy_box(body(step, box * kBoxStrips), &p.bodies[tile.part], filled(step),
                    tile.column * (bytes.body / kBoxUnit), tile.strip, work.matrix);
      if (bytes.header == 0 || box >= kHeaderBoxes) continue;
      ptx::copy_box(header(step, box * kBoxStrips), &p.headers[tile.part], filled(step),
                    bytes.header_at(tile.column, p.m.strip_tiles) / kBoxUnit, tile.strip,
                    work.matrix);
    }
    ptx::copy_box(x(step), &p.x, filled(step),
                  (work.first_step + step) * (kSwizzledRowBytes / kBoxUnit), work.first_x_row);
  }
};

template <DType T, Tiling Shape>
__device__ void start_multiplying(Accumulators<Shape>& sums, uint32_t (&a)[Shape.warp_tiles][2][4],
                                  const uint8_t* x, int half) {
  ptx::pin(a);
  ptx::fence_wgmma();
#pragma unroll
  for (int step = 0; step < 2; ++step) {
#pragma unroll
    for (int tile = 0; tile < Shape.warp_tiles; ++tile) {
      ptx::wgmma<T>(sums[tile], a[tile][step], {x, (2 * half + step) * 2 * kChunkBytes});
    }
  }
  ptx::commit_wgmma();
}

template <class Codec, DType T, int Index>
__global__ void __launch_bounds__(kTilings[Index].threads(), kTilings[Index].resident)
    wgmma_kernel(const __grid_constant__ WgmmaMatmul p) {
  constexpr Tiling Shape = kTilings[Index];
  if (ptx::level() != Level::sm90a) return;
  using Ring = WgmmaRing<Codec::kBytes, Shape>;
  // A stage is refilled two steps after its use, so that the copying thread seldom waits.
  constexpr int kAhead = Shape.stages - 2;
  const bool copier = threadIdx.x == 0;
  if (copier) Ring::init();
  ptx::sync_block();
  const Work<Shape> work(p.m);
  if (work.positions == 0) return;
  if (copier) {
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) Ring::start_copies(p, work, step);
  }
  Fragments<Codec, T, Shape> fragments(p.m, work);
  Epilogue<T, Shape, Codec::kIsFpx> epilogue(p.m, work);

  Accumulators<Shape> sums = {};
  ptx::pin(sums);
  uint32_t a[2][Shape.warp_tiles][2][4];
  for (int step = 0; step < work.steps; ++step) {
    const auto tiles = [&](unsigned index) {
      return StagedTile{Ring::body(step, index), Ring::header(step, index)};
    };
    ptx::wait_for_phase(Ring::filled(step), Ring::parity(step));
    fragments.begin(tiles, step);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ptx::wait_for_wgmma<1>();  // this half of the step before is done, so a[half] is free
      if (half == 1 && step > 0 && threadIdx.x % kWarpSize == 0)
        ptx::arrive(Ring::drained(step - 1));
      fragments.decode(a[half], tiles, half);
      start_multiplying<T, Shape>(sums, a[half], Ring::x(step), half);
    }
    if (copier) Ring::start_copies(p, work, step + kAhead);
    ptx::sync_warp();
  }
  ptx::wait_for_wgmma<0>();
  ptx::pin(sums);
  fragments.finish(sums);
  epilogue.write(sums);
}

}  // namespace tq::cuda
