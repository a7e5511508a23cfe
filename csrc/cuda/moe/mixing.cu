#include "cuda/moe/mixing.cuh"

#include "cuda/chunks.cuh"
#include "cuda/launch.cuh"

namespace tq::cuda {
namespace {

// Up to so many values, a thread for each ends sooner than wide loads would.
constexpr int kFewValues = 1 << 16;

struct Mixing {
  const void* outputs;
  DType output_dtype;
  Routes routes;
  const void* weights;
  DType weight_dtype;
  bool weights_are_double;
  int tokens, top_k, hidden;
  SharedOutput shared;
  Residual residual;
  void* y;
  DType dtype;
};

// Count is 8, for whole chunks, or 1. Null data gives zeros.
template <int Count>
__device__ Eight load(const void* data, DType dtype, int64_t index) {
  if (!data) return {};
  return Count == 1 ? Eight{load_float(data, dtype, index)} : load_eight(data, dtype, index);
}

// Adds up each token's experts, in the order of its choices.
template <int Count>
__global__ void mix_kernel(const __grid_constant__ Mixing m) {
  follow_earlier_kernels();
  const int64_t index = thread_item() * Count, token = index / m.hidden, row = index % m.hidden;
  if (token >= m.tokens) return;
  const Eight earlier = load<Count>(m.residual.data, m.dtype, index);
  Eight total = load<Count>(m.shared.data, m.dtype, index);
  const float shared_weight = m.shared.weights ? m.shared.weights[token] : 1;
#pragma unroll
  for (int i = 0; i < Count; ++i) total.at[i] *= shared_weight;
#pragma unroll 4
  for (int64_t slot = token * m.top_k; slot < (token + 1) * m.top_k; ++slot) {
    if (m.routes.expert(slot) == kNoExpert) continue;
    const float weight = m.weights_are_double ? float(static_cast<const double*>(m.weights)[slot])
                                              : load_float(m.weights, m.weight_dtype, slot);
    const Eight output = load<Count>(m.outputs, m.output_dtype, slot * m.hidden + row);
#pragma unroll
    for (int i = 0; i < Count; ++i) total.at[i] = fmaf(weight, output.at[i], total.at[i]);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) total.at[i] = fmaf(m.residual.scale, total.at[i], earlier.at[i]);
  if (Count == 1) return store_float(m.y, m.dtype, index, total.at[0]);
  if (m.dtype == DType::f16) return store_eight<DType::f16>(m.y, index, total);
  store_eight<DType::bf16>(m.y, index, total);
}

struct Clearing {
  Routes routes;
  void* y;
  int columns;
  DType dtype;
};

// A warp for each slot.
__global__ void clear_kernel(const __grid_constant__ Clearing c) {
  follow_earlier_kernels();
  const int64_t slot = thread_item() / kWarpSize;
  if (slot >= c.routes.slots || c.routes.expert(slot) != kNoExpert) return;
  for (int i = threadIdx.x % kWarpSize; i < c.columns; i += kWarpSize)
    store_float(c.y, c.dtype, slot * c.columns + i, 0);
}

}  // namespace

void mix(const Queue& queue, const MoeFfn& op, int64_t first, int tokens, const Routes& routes,
         const void* outputs, DType dtype) {
  const int hidden = op.down.shape.rows, top_k = op.choices.top_k;
  const auto rows = [&](auto* data) { return data ? row_at(data, first, hidden, op.dtype) : data; };
  const std::optional<DType> weight_dtype = op.router_weights.dtype;
  const Mixing m{
      .outputs = outputs,
      .output_dtype = dtype,
      .routes = routes,
      .weights = static_cast<const char*>(op.router_weights.data) +
                 first * top_k * (weight_dtype ? size_of(*weight_dtype) : 8),
      .weight_dtype = weight_dtype.value_or(DType::f32),
      .weights_are_double = !weight_dtype,
      .tokens = tokens,
      .top_k = top_k,
      .hidden = hidden,
      .shared = {rows(op.shared.data), op.shared.weights ? op.shared.weights + first : nullptr},
      .residual = {rows(op.residual.data), op.residual.scale},
      .y = rows(op.y),
      .dtype = op.dtype};
  const int64_t values = int64_t{tokens} * hidden;
  if (values > kFewValues && op.dtype != DType::f32 &&
      are_chunks(2 * int64_t{hidden}, m.y, m.shared.data, m.residual.data)) {
    return launch<mix_kernel<8>>(queue, early_grid_for_items(values / 8), m);
  }
  launch<mix_kernel<1>>(queue, early_grid_for_items(values), m);
}

void clear_unrouted(const Queue& queue, const Routes& routes, void* y, int columns, DType dtype) {
  launch<clear_kernel>(queue, early_grid_for_items(int64_t{routes.slots} * kWarpSize),
                       Clearing{routes, y, columns, dtype});
}

}  // namespace tq::cuda
