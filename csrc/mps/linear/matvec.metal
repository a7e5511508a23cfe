// The product for a few tokens, which is bound by reading the weights.
//
// A simdgroup takes TQ_ROWS rows and TQ_TOKENS choices. Its lanes take adjacent units, so that they
// read adjacent bytes, and each uses its 32 activations on all the rows. Codes are summed against
// activations first and scaled once a run. With ids, TQ_TOKENS is 1.
#include "linear/product.h"
#include "moe/routing.h"

constant constexpr uint kRows = TQ_ROWS;
constant constexpr uint kTokens = TQ_TOKENS;
static_assert(16 % kRows == 0, "a simdgroup's rows must lie within the padded matrix");

TQ_INLINE float sum_of(float4 v) { return (v.x + v.y) + (v.z + v.w); }

// A run's share of a product. x: its 16 activations.
TQ_INLINE float run_product(Piece first, Piece second, float2 scaling, const thread float4* x) {
  const float4 sums =
      fma(first.low, x[0], fma(first.high, x[1], fma(second.low, x[2], second.high * x[3])));
  const float product = scaling.x * sum_of(sums);
  if (!Format::kHasOffset) return product;
  return fma(scaling.y, sum_of((x[0] + x[1]) + (x[2] + x[3])), product);
}

kernel void tq_matvec(const device uchar* x [[buffer(0)]], const device uchar* packed [[buffer(1)]],
                      const device float* scales [[buffer(2)]],
                      const device uchar* biases [[buffer(3)]],
                      const device uchar* ids [[buffer(4)]], device uchar* y [[buffer(5)]],
                      constant Product& job [[buffer(6)]],
                      uint3 group [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  const uint first_choice = group.x * kTokens,
             first_row = (group.y * TQ_SIMDGROUPS + simdgroup) * kRows;
  const uint rows = uint(job.rows), units = uint(job.units), row_bytes = uint(job.row_bytes);
  const uint count = uint(job.choices) - first_choice;
  if (first_row >= rows) return;
  const uint expert = job.ids_type == kAbsent
                          ? 0u
                          : bucket_of(load_index(ids, first_choice, job.ids_type), job.experts);
  if (expert >= job.experts) {
    if (lane < kRows && first_row + lane < rows) {
      store_result(job, y, first_choice, first_row + lane,
                   result_without_expert(expert, job.experts));
    }
    return;
  }

  const device uchar* matrix_rows = packed + expert * job.matrix_bytes + first_row * job.row_bytes;
  const device uchar* inputs = input_row(job, x, first_choice);
  float sums[kTokens][kRows] = {};
  for (uint unit = lane; unit < units; unit += kLanes) {
    TQ_UNROLL for (uint run = 0; run < 2; ++run) {
      Piece first[kRows], second[kRows];
      float2 scaling[kRows];
      TQ_UNROLL for (uint r = 0; r < kRows; ++r) {
        const device uchar* row = matrix_rows + r * row_bytes;
        first[r] = codes_of<Format>(row, unit, run, 0);
        second[r] = codes_of<Format>(row, unit, run, 1);
        scaling[r] = scaling_of<Format>(row, unit, run);
      }
      const uint column = first_column<Format>(unit, run);
      TQ_UNROLL for (uint t = 0; t < kTokens; ++t) {
        if (t > 0 && t >= count) continue;
        float4 activations[4];
        TQ_UNROLL for (uint i = 0; i < 4; ++i) {
          activations[i] = load_four<Input>(inputs + t * job.x_stride, column + 4 * i);
        }
        TQ_UNROLL for (uint r = 0; r < kRows; ++r) {
          sums[t][r] += run_product(first[r], second[r], scaling[r], activations);
        }
      }
    }
  }

  // Each sum goes to a lane of its own, so that all are finished at once.
  float own = 0.0f;
  TQ_UNROLL for (uint i = 0; i < kTokens * kRows; ++i) {
    const float sum = simd_sum(sums[i / kRows][i % kRows]);
    if (lane == i) own = sum;
  }
  const uint token = lane / kRows, row = first_row + lane % kRows;
  if (token < kTokens && token < count && row < rows) {
    store_result(job, y, first_choice + token, row,
                 finished(job, scales, biases, expert, row, own));
  }
}
