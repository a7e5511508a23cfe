// The product for many tokens, on simdgroup matrices in FP32.
//
// A threadgroup takes 64 rows and a tile of up to TQ_TOKENS choices; each simdgroup has 16 of the
// rows. Weights never pass through threadgroup memory: a lane unpacks a run of its two rows into
// left operands, and uses them on all the tokens. A step is one run of four adjacent units, and
// its 64 columns of x are staged for all four simdgroups. Tokens that a tile lacks are skipped
// eight at a time, so an expert with few tokens costs little.
#include "fragment.h"
#include "linear/product.h"
#include "moe/routing.h"

constant constexpr uint kTokens = TQ_TOKENS;
constant constexpr uint kEights = kTokens / 8;
constant constexpr uint kStagedRow = 16 + 1;  // in float4, padded to spread tokens over the banks
static_assert(TQ_SIMDGROUPS == 4, "128 threads stage eight tokens at a time");

// The weights of one row in one step: column 2 * pair of the operand takes the first piece.
struct RunWeights {
  Piece first, second;
};

// Past the end of the row, zeros.
TQ_INLINE RunWeights unpack_run(const device uchar* row, uint unit, uint units, uint run) {
  const uint held = min(unit, units - 1);
  const float2 scaling = unit < units ? scaling_of<Format>(row, held, run) : float2(0.0f);
  return {scaled<Format>(codes_of<Format>(row, held, run, 0), scaling),
          scaled<Format>(codes_of<Format>(row, held, run, 1), scaling)};
}

// a and b: this lane's eight staged activations of its two tokens.
TQ_INLINE float2 accumulate(RunWeights w, Piece a, Piece b, float2 sum) {
  TQ_UNROLL for (uint i = 0; i < 4; ++i) {
    sum = multiply_add(float2(w.first.low[i], w.second.low[i]), float2(a.low[i], b.low[i]), sum);
    sum =
        multiply_add(float2(w.first.high[i], w.second.high[i]), float2(a.high[i], b.high[i]), sum);
  }
  return sum;
}

// Linear has no order: its choices are the tokens.
TQ_INLINE uint choice_at(constant Product& job, const device uint* order, uint index) {
  return job.ids_type == kAbsent ? index : order[index];
}

kernel void tq_matmul(const device uchar* x [[buffer(0)]], const device uchar* packed [[buffer(1)]],
                      const device float* scales [[buffer(2)]],
                      const device uchar* biases [[buffer(3)]],
                      const device uint* order [[buffer(4)]],
                      const device Tile* tiles [[buffer(5)]], device uchar* y [[buffer(6)]],
                      constant Product& job [[buffer(7)]],
                      uint3 group [[threadgroup_position_in_grid]],
                      uint simdgroup [[simdgroup_index_in_threadgroup]],
                      uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float4 staged[kTokens][kStagedRow];

  const bool is_routed = job.ids_type != kAbsent;
  const uint expert = is_routed ? tiles[group.x].bucket : 0u;
  const uint first = is_routed ? tiles[group.x].first : group.x * kTokens;
  const uint count =
      is_routed ? tiles[group.x].count : min(uint(job.choices) - first, uint(kTokens));
  if (count == 0) return;
  const bool has_expert = expert < job.experts;
  const uint rows = uint(job.rows), units = has_expert ? uint(job.units) : 0u;

  // A thread stages one float4 of every eighth token. Past the tile's end, it repeats the last.
  const uint own_four = lane % 16, own_token = 2 * simdgroup + lane / 16;
  uint inputs[kEights];
  TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
    const uint choice = choice_at(job, order, first + min(8 * e + own_token, count - 1));
    inputs[e] = choice / uint(job.choices_per_input);
  }

  // A simdgroup past the last rows repeats them, as it has to stage and to meet the others.
  const uint line = row_of_lane(lane), pair = pair_of_lane(lane);
  const uint panel = 4 * group.y + simdgroup, held_panel = min(panel, (rows - 1) / 16);
  const device uchar* upper_row =
      packed + expert * job.matrix_bytes + (16 * held_panel + line) * job.row_bytes;
  const device uchar* lower_row = upper_row + 8 * job.row_bytes;

  float2 sums[kEights][2] = {};
  for (uint first_unit = 0; first_unit < units; first_unit += 4) {
    TQ_UNROLL for (uint run = 0; run < 2; ++run) {
      const RunWeights upper = unpack_run(upper_row, first_unit + pair, units, run);
      const RunWeights lower = unpack_run(lower_row, first_unit + pair, units, run);

      const uint unit = first_unit + own_four / 4;
      const uint column = first_column<Format>(unit, run) + own_four % 4 * 4;
      threadgroup_barrier(mem_flags::mem_threadgroup);
      TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
        if (8 * e >= count) continue;
        staged[8 * e + own_token][own_four] =
            unit < units ? load_four<Input>(x + inputs[e] * job.x_stride, column) : float4(0.0f);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);

      TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
        if (8 * e >= count) continue;
        const uint token = 8 * e + pair;  // and token + 4
        const Piece a = {staged[token][2 * line], staged[token][2 * line + 1]};
        const Piece b = {staged[token + 4][2 * line], staged[token + 4][2 * line + 1]};
        sums[e][0] = accumulate(upper, a, b, sums[e][0]);
        sums[e][1] = accumulate(lower, a, b, sums[e][1]);
      }
    }
  }

  TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
    TQ_UNROLL for (uint i = 0; i < 4; ++i) {
      const uint token = 8 * e + pair + 4 * (i % 2), row = 16 * panel + line + 8 * (i / 2);
      if (token >= count || row >= rows) continue;
      const float value = has_expert
                              ? finished(job, scales, biases, expert, row, sums[e][i / 2][i % 2])
                              : result_without_expert(expert, job.experts);
      store_result(job, y, choice_at(job, order, first + token), row, value);
    }
  }
}
