// A router: the norm, a logit for each expert, and the choice of the best.
//
// For a few tokens, a block takes one token and four experts, so that many multiprocessors share
// the reading of the weight. Each works out the norm for itself while its rows arrive. The last of
// a token's blocks chooses, in one warp.
#include "cuda/arrival.cuh"
#include "cuda/layer/norm.cuh"
#include "cuda/layer/sigmoid.cuh"

namespace tq::cuda::layer {
namespace {

constexpr int kMostTokens = 32, kBlockRows = 4, kMostThreads = 512;

// An expert as one integer, which is larger for a larger logit and, among equals, for a lower id.
// All differ, even if logits are NaN, and none has all or none of its bits set.
struct Candidate {
  uint64_t key;

  __device__ static Candidate of(float logit, int id) {
    const uint32_t bits = __float_as_uint(logit + 0.0f);  // which turns -0 into 0
    return {uint64_t{bits & kSign ? ~bits : bits | kSign} << 32 | (kSign - id)};
  }
  __device__ int id() const { return kSign - uint32_t(key); }
  __device__ float logit() const {
    const uint32_t bits = key >> 32;
    return __uint_as_float(bits & kSign ? bits & ~kSign : ~bits);
  }

 private:
  static constexpr uint32_t kSign = 0x80000000;
};

// For all lanes of a warp.
__device__ Candidate best_below(Candidate limit, const float* logits, int experts) {
  uint64_t best = 0;
#pragma unroll 4
  for (int id = threadIdx.x % kWarpSize; id < experts; id += kWarpSize) {
    const uint64_t key = Candidate::of(logits[id], id).key;
    if (key < limit.key && key > best) best = key;
  }
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) {
    const uint64_t high = ptx::shuffle_xor(uint32_t(best >> 32), bit);
    best = max(best, high << 32 | ptx::shuffle_xor(uint32_t(best), bit));
  }
  return {best};
}

// For all lanes of a warp. A NaN makes every weight NaN, and leaves the ids in range.
__device__ void choose_for(const Choice& c, int64_t token, const float* logits) {
  const int lane = threadIdx.x % kWarpSize;
  float* weights = c.weights + token * c.top_k;
  Candidate best{~uint64_t{0}};
  float largest = 0, chosen = 0, first_of_lane = 0;
#pragma unroll 1
  for (int k = 0; k < c.top_k; ++k) {
    best = best_below(best, logits, c.experts);
    if (k == 0) largest = best.logit();
    const float share = exponential(best.logit() - largest);
    chosen += share;
    if (k % kWarpSize != lane) continue;
    c.ids[token * c.top_k + k] = best.id();
    if (k == lane) first_of_lane = share;
    if (k != lane) weights[k] = share;
  }
  float total = 0;
#pragma unroll 4
  for (int id = lane; id < c.experts; id += kWarpSize) total += exponential(logits[id] - largest);
  total = lane_sum<kWarpSize>(total);
  const float factor = ptx::fast_reciprocal(c.normalize && total == total ? chosen : total);
#pragma unroll 1
  for (int k = lane; k < c.top_k; k += kWarpSize)
    weights[k] = (k == lane ? first_of_lane : weights[k]) * factor;
}

struct Routing : Route {
  int expert_blocks, token_blocks;  // a token has one block more for a shared gate
  float* logits;                    // (tokens, experts)
  Arrivals arrivals;                // one for each token
};

struct Piece {
  Eight x, norm_weight, rows[kBlockRows];
};

template <bool IsAligned>
__global__ void __launch_bounds__(kMostThreads) route_kernel(const __grid_constant__ Routing r) {
  const Choice& c = r.choice;
  const int token = blockIdx.x / r.token_blocks, block = blockIdx.x % r.token_blocks;
  const bool is_shared = block == r.expert_blocks;
  const Gate gate = is_shared ? r.shared_gate : r.router;
  const int first = is_shared ? 0 : block * kBlockRows;
  const int rows = is_shared ? 1 : min(kBlockRows, c.experts - first);
  const char* weight =
      static_cast<const char*>(gate.data) + int64_t{first} * r.size * size_of(gate.dtype);
  if (token == 0) prefetch(weight, gate.dtype, int64_t{rows} * r.size);
  if (blockIdx.x == 0) prefetch(r.norm.weight, r.dtype, r.size);
  follow_earlier_kernels();

  const int64_t start = int64_t{token} * r.size;
  const Pieces pieces(r.size, [&](int column) {
    Piece p{Eight::load<IsAligned>(r.x, r.dtype, start, column, r.size),
            Eight::load<IsAligned>(r.norm.weight, r.dtype, 0, column, r.size)};
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i) {
      p.rows[i] = Eight::load<IsAligned>(weight, gate.dtype, int64_t{min(i, rows - 1)} * r.size,
                                         column, r.size);
    }
    return p;
  });
  if (!is_shared) r.arrivals.claim(token);

  float squares = 0;
  pieces.for_each(
      [&](const Piece& p, int) { squares += dot(p.x.floats(r.dtype), p.x.floats(r.dtype)); });
  const float factor = norm_factor(r.norm, block_sum(squares, 0), r.size);
  std::array<float, kBlockRows> sums{};
  pieces.for_each([&](const Piece& p, int column) {
    const Eight y = Eight::rounded(
        normed(p.x.floats(r.dtype), factor, r.norm, p.norm_weight.floats(r.dtype)), r.dtype);
    if (block == 0) y.store<IsAligned>(r.normed, r.dtype, start, column, r.size);
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i)
      sums[i] += dot(y.floats(r.dtype), p.rows[i].floats(gate.dtype));
  });
  sums = block_sums(sums, 1);

  if (is_shared) {
    if (threadIdx.x == 0) c.shared_weight[token] = sigmoid(sums[0]);
    return;
  }
  float* logits = r.logits + token * c.experts;
#pragma unroll
  for (int i = 0; i < kBlockRows; ++i) {
    if (int(threadIdx.x) == i && i < rows) logits[first + i] = sums[i];
  }
  if (r.arrivals.is_last(token, r.expert_blocks) && threadIdx.x < kWarpSize)
    choose_for(c, token, logits);
}

struct Choosing : Choice {
  const float *logits, *shared_logits;
};

// A warp for each token.
__global__ void choose_kernel(const __grid_constant__ Choosing c) {
  follow_earlier_kernels();
  const int64_t token = thread_item() / kWarpSize;
  if (token >= c.tokens) return;
  if (c.shared_weight && threadIdx.x % kWarpSize == 0)
    c.shared_weight[token] = sigmoid(c.shared_logits[token]);
  choose_for(c, token, c.logits + token * c.experts);
}

}  // namespace

bool routes_in_one_launch(const Choice& c) {
  return c.tokens <= kMostTokens && c.experts <= kBlockRows * Arrivals::kMostBlocks;
}

void route(const Queue& queue, Scratch& scratch, const Route& p) {
  const Choice& c = p.choice;
  if (c.tokens == 0) return;
  const int blocks = ceil_div(c.experts, kBlockRows);
  const Routing r{p, blocks, blocks + bool(c.shared_weight),
                  scratch.take<float>(c.tokens * c.experts), Arrivals(scratch, c.tokens)};
  const Grid grid{.blocks = c.tokens * r.token_blocks,
                  .threads = threads_for_row(p.size, kMostThreads),
                  .shared_bytes = (1 + kBlockRows) * kSumBytes,
                  .starts_early = true};
  for (const Gate& g : {Gate{p.x, p.dtype},
                        {p.norm.weight, p.dtype},
                        {p.normed, p.dtype},
                        p.router,
                        p.shared_gate}) {
    if (!is_aligned<kPieceColumns>(g.data, g.dtype, p.size))
      return launch<route_kernel<false>>(queue, grid, r);
  }
  launch<route_kernel<true>>(queue, grid, r);
}

void choose(const Queue& queue, const Choice& choice, const float* logits,
            const float* shared_logits) {
  launch<choose_kernel>(queue, early_grid_for_items(choice.tokens * kWarpSize),
                        Choosing{choice, logits, shared_logits});
}

}  // namespace tq::cuda::layer
