// From a token's projections to its query and its rows in the cache: head norms, RoPE, the balance,
// the Hadamard rotation and the encoding, with no trip through memory between them.
//
// A thread has four neighbouring numbers of one head, which is what the encoder of blocks takes.
// It loads RoPE's partners of those as well, so that all of its loads start at once. A block has
// only keys, only values or only queries; those that encode come first, since they take longest.
#include <bit>

#include "cuda/attention/encode.cuh"
#include "cuda/attention/exchange.cuh"
#include "cuda/layer/norm.cuh"

namespace tq::cuda::layer {
namespace {

using attention::BlockEncoder, attention::Encoding, attention::Exchange, attention::RowFormat;
using Four = Vector<4>;
using Floats = Four::Floats;

constexpr int kLeastThreads = 128, kMostThreads = std::bit_ceil(unsigned{kMaxHeadDim}) / 4;

enum Kind { kKeys, kValues, kQueries, kKinds };

struct Part : Heads {
  int first_head, heads;  // among those of a token
  int group;              // of heads that share a balance
  unsigned blocks;
  RowFormat format;
  Encoding encoding;
};

struct Arguments : Rope {
  Part parts[kKinds];
  int head_threads;  // a power of two
};

// The numbers that a thread has.
struct Place {
  int kind = 0;
  int token, head, column;
  bool exists;  // or else it stands in for the last head, so as to take part in the shuffles

  __device__ explicit Place(const Arguments& a) {
    unsigned block = blockIdx.x;
    while (block >= a.parts[kind].blocks) block -= a.parts[kind++].blocks;
    const unsigned heads = a.parts[kind].heads, rows = a.tokens * heads;
    const unsigned row = block * (blockDim.x / a.head_threads) + threadIdx.x / a.head_threads;
    exists = row < rows;
    token = min(row, rows - 1) / heads;
    head = min(row, rows - 1) % heads;
    column = 4 * (threadIdx.x & (a.head_threads - 1));
  }
};

// All that a thread reads.
template <bool IsAligned>
struct Operands {
  Four x, partners, weight, partner_weight, cos, sin, offsets, scales;
  int64_t slot;

  __device__ Operands(const Arguments& a, DType dtype, const Part& part, const Place& at,
                      int rotated) {
    const auto own = [&](const void* data, DType type, int64_t start, int size) {
      return Four::load<IsAligned>(data, type, start, at.column, size);
    };
    const auto opposite = [&](const void* data, int64_t start) {
      return Four::gather<IsAligned>(data, dtype, start, [&](int i) {
        const int column = at.column + i, half = rotated / 2;
        return column >= rotated ? -1 : column < half ? column + half : column - half;
      });
    };
    const int64_t head = at.token * a.qkv.token_stride + (part.first_head + at.head) * a.head_dim;
    x = own(a.qkv.data, dtype, head, a.head_dim);
    partners = opposite(a.qkv.data, head);
    weight = own(part.norm.weight, dtype, 0, a.head_dim);
    partner_weight = opposite(part.norm.weight, 0);
    cos = own(a.cos.data, dtype, at.token * a.cos.token_stride, rotated);
    sin = own(a.sin.data, dtype, at.token * a.sin.token_stride, rotated);
    const void* balance = at.kind == kValues ? nullptr : a.balance.data;
    const int64_t start =
        at.token * a.balance.token_stride + unsigned(at.head) / part.group * a.balance.head_stride;
    offsets = own(balance, DType::f32, start, a.head_dim);
    scales = own(balance, DType::f32, start + a.head_dim, a.head_dim);
    slot = a.slots && at.kind != kQueries ? a.slots(at.token) : 0;
  }
};

// After the norm and RoPE, and rounded to qkv's type.
template <bool IsAligned>
__device__ Floats roped(const Arguments& a, DType dtype, const Norm& norm,
                        const Operands<IsAligned>& in, int column, int rotated,
                        Exchange& exchange) {
  Floats x = in.x.floats(dtype), partners = in.partners.floats(dtype);
  if (norm.weight) {
    const float factor = norm_factor(norm, exchange.sum(dot(x, x), a.head_threads), a.head_dim);
    x = normed(x, factor, norm, in.weight.floats(dtype));
    partners = normed(partners, factor, norm, in.partner_weight.floats(dtype));
  }
  const Floats cos = in.cos.floats(dtype), sin = in.sin.floats(dtype);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float partner = 2 * (column + i) < rotated ? -partners[i] : partners[i];
    if (column + i < rotated) x[i] = fmaf(x[i], cos[i], partner * sin[i]);
  }
  return Four::rounded(x, dtype).floats(dtype);
}

// Null for a head that is not stored.
__device__ uint8_t* target_row(const Arguments& a, const Place& at, int64_t slot) {
  int64_t page = at.token, position = 0;
  if (a.slots && at.kind != kQueries) {
    if (!attention::is_stored(slot, a.pages * a.page_size)) return nullptr;
    page = slot / a.page_size, position = slot % a.page_size;
  }
  return at.exists ? a.parts[at.kind].target.row(page, at.head, position) : nullptr;
}

// The instance for FP32 goes number by number, and so serves unaligned rows of any type too. The
// encoders take many registers, so rows of floats have instances without them.
template <DType T, bool Encodes>
__global__ void __launch_bounds__(kMostThreads) rope_kernel(const __grid_constant__ Arguments a) {
  constexpr bool kIsAligned = T != DType::f32;
  const DType dtype = kIsAligned ? T : a.dtype;
  const Place at(a);
  const Part& part = a.parts[at.kind];
  if (at.token == 0 && at.head == 0) prefetch(part.norm.weight, dtype, a.head_dim);
  follow_earlier_kernels();
  const int rotated = at.kind == kValues ? 0 : a.rotated;
  const Operands<kIsAligned> in(a, dtype, part, at, rotated);
  Exchange exchange;
  Floats x = roped(a, dtype, part.norm, in, at.column, rotated, exchange);

  const Floats offsets = in.offsets.floats(DType::f32), scales = in.scales.floats(DType::f32);
  if (a.logit_offsets && at.kind == kQueries) {
    const float lacking = a.balance.data ? exchange.sum(dot(x, offsets), a.head_threads) : 0;
    if (at.exists && at.column == 0) a.logit_offsets[at.token * a.heads + at.head] = lacking;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (at.column + i >= a.head_dim) {
      x[i] = 0;
    } else if (a.balance.data && at.kind != kValues) {
      x[i] = at.kind == kKeys ? (x[i] - offsets[i]) / scales[i] : x[i] * scales[i];
    }
  }
  const float4 y = exchange.rotated(float4{x[0], x[1], x[2], x[3]}, part.rotation);

  const RowFormat& format = part.format;
  uint8_t* row = at.column < format.dim ? target_row(a, at, in.slot) : nullptr;
  if (Encodes && format.is_quantized) {
    uint8_t* block = row ? row + at.column / kKvBlock * format.run_bytes : nullptr;
    if (format.has_table) return BlockEncoder<true>(format, part.encoding, y).write(block);
    return BlockEncoder<false>(format, part.encoding, y).write(block);
  }
  const auto storable = [&](float number) { return attention::storable(number, format.dtype); };
  const Four out =
      Four::rounded({storable(y.x), storable(y.y), storable(y.z), storable(y.w)}, format.dtype);
  if (row) out.store<kIsAligned>(row, format.dtype, 0, at.column, format.dim);
}

bool has_whole_vectors(const Arguments& a) {
  const auto rows = [&](const Strided& s, DType dtype) {
    return is_aligned<4>(s.data, dtype, s.token_stride, s.head_stride, a.head_dim, a.rotated / 2);
  };
  const auto target = [&](const Part& part) {
    const attention::Cache& c = part.target;
    const int size = size_of(part.format.dtype);
    return is_aligned<4>(part.norm.weight, a.dtype) &&
           (part.format.is_quantized ||
            is_aligned<4>(c.data, part.format.dtype, c.page_stride / size, c.head_stride / size,
                          c.row_stride / size));
  };
  return rows(a.qkv, a.dtype) && rows(a.cos, a.dtype) && rows(a.sin, a.dtype) &&
         rows(a.balance, DType::f32) && std::all_of(a.parts, a.parts + kKinds, target);
}

}  // namespace

void rope(const Queue& queue, const Rope& p) {
  Arguments a{p};
  const int widest = std::max({p.keys.target.dim, p.values.target.dim, kKvBlock});
  a.head_threads = std::bit_ceil(unsigned(widest)) / 4;
  const int threads = std::max(a.head_threads, kLeastThreads);
  const auto part = [&](const Heads& heads, int first_head, int count) {
    return Part{heads,
                first_head,
                count,
                count / p.kv_heads,
                unsigned(ceil_div(p.tokens * count, threads / a.head_threads)),
                RowFormat::of(heads.target.format, heads.target.dim),
                Encoding::of(heads.target.format)};
  };
  a.parts[kQueries] = part(p.queries, 0, p.heads);
  a.parts[kKeys] = part(p.keys, p.heads, p.kv_heads);
  a.parts[kValues] = part(p.values, p.heads + p.kv_heads, p.kv_heads);
  Grid grid{
      .threads = threads, .shared_bytes = Exchange::shared_bytes(threads), .starts_early = true};
  bool encodes = false;
  for (const Part& each : a.parts) grid.blocks += each.blocks, encodes |= each.format.is_quantized;

  if (a.dtype == DType::f32 || !has_whole_vectors(a))
    return launch<rope_kernel<DType::f32, true>>(queue, grid, a);
  with_index<2>(encodes, [&](auto index) {
    constexpr bool kEncodes = decltype(index)::value;
    if (a.dtype == DType::f16) return launch<rope_kernel<DType::f16, kEncodes>>(queue, grid, a);
    launch<rope_kernel<DType::bf16, kEncodes>>(queue, grid, a);
  });
}

}  // namespace tq::cuda::layer
