// Flash attention over dense or paged caches in any KV format, for decode and for prefill.
//
// A simdgroup works alone, on 8 * TQ_EIGHTS query rows and one split of their keys, 32 keys a
// step. It computes both products transposed, as logits = K Q' and sums = V' weights. Then keys
// and values are left operands, which each lane unpacks straight from the cache; the weights come
// out as the right operand that the second product needs; and a lane always holds the same two
// queries, so it rescales its sums without asking another. There is no barrier.
//
// A wide value is cut into slices of TQ_SLICE numbers, so that a task's sums fit its registers.
#include "attention/rows.h"
#include "attention/sequences.h"
#include "attention/softmax.h"
#include "fragment.h"

typedef TQ_QUERY Query;
typedef TQ_KEYS Keys;
typedef TQ_VALUES Values;

constant constexpr uint kEights = TQ_EIGHTS;
constant constexpr uint kKeyUnits = (Keys::kDim + 31) / 32;
constant constexpr uint kValuePieces = (Values::kDim + 7) / 8;
constant constexpr uint kSlices = (Values::kDim + TQ_SLICE - 1) / TQ_SLICE;
constant constexpr uint kChunks = TQ_SLICE / 64;  // a chunk is a piece for each of eight lanes
constant constexpr uint kStagedPerSimdgroup = 2 * kEights * kKeyUnits * kLanes;

struct Scaling {
  float gain, softcap;  // with a softcap, gain is scale / softcap
};

// One of the two query rows that a lane has in each eight. Past the last row, it is the last.
struct QueryRow {
  uint query, head;
  bool exists;
};

TQ_INLINE QueryRow query_row(constant Attention& job, Sequence sequence, uint kv_head, uint index) {
  const uint row = min(sequence.first_row + index, sequence.rows - 1), group = uint(job.group);
  return {row / group, kv_head * group + row % group, sequence.first_row + index < sequence.rows};
}

TQ_INLINE long offset_of(constant long* strides, Sequence sequence, QueryRow row) {
  return sequence.batch * strides[0] + row.head * strides[1] +
         (sequence.first_query + row.query) * strides[2];
}

// Threadgroup memory stands in for registers: a lane reads back only what it staged itself.
TQ_INLINE uint staged_at(uint unit, uint own_row, uint lane) {
  return (unit * 2 * kEights + own_row) * kLanes + lane;
}

// -infinity hides the key.
TQ_INLINE float added_to_logit(constant Attention& job, const device uchar* mask, Sequence sequence,
                               QueryRow row, int key) {
  const int2 sees = visible_keys(job, sequence, row.query);
  if (key < sees.x || key >= sees.y) return -INFINITY;
  if (job.mask_type == kAbsent) return 0.0f;
  const long index = sequence.index * job.mask_strides[0] + row.head * job.mask_strides[1] +
                     row.query * job.mask_strides[2] + key * job.mask_strides[3];
  if (job.mask_type == kBool) return mask[index] != 0 ? 0.0f : -INFINITY;
  return load_float(mask, index, job.mask_type);
}

TQ_INLINE bool is_finite(Piece piece) {
  const float4 zeros = piece.low * 0.0f + piece.high * 0.0f;
  return !isnan(zeros.x + zeros.y + zeros.z + zeros.w);
}

typedef float2 ChunkSums[kEights][8];

// A weight of zero does not hide a NaN from a product. So a piece that is not finite becomes
// zeros, and its sums become NaN for just the queries that see it.
TQ_INLINE void screen(thread Piece& a, thread Piece& b, const thread float2* logits,
                      thread ChunkSums& sums) {
  const bool a_is_finite = is_finite(a), b_is_finite = is_finite(b);
  if (simd_all(a_is_finite && b_is_finite)) return;
  const float2 faults = float2(a_is_finite ? 0.0f : 1.0f, b_is_finite ? 0.0f : 1.0f);
  TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
    const float2 sees =
        float2(logits[e].x == -INFINITY ? 0.0f : 1.0f, logits[e].y == -INFINITY ? 0.0f : 1.0f);
    const float2 seen = multiply_add(faults, sees, float2(0.0f));
    const float2 poison = float2(seen.x > 0.0f ? NAN : 0.0f, seen.y > 0.0f ? NAN : 0.0f);
    TQ_UNROLL for (uint i = 0; i < 8; ++i) sums[e][i] += poison;
  }
  if (!a_is_finite) a = {float4(0.0f), float4(0.0f)};
  if (!b_is_finite) b = {float4(0.0f), float4(0.0f)};
}

// The online softmax of a lane's queries. `totals` covers this lane's keys alone.
struct Running {
  float2 maxima[kEights], totals[kEights];
  ChunkSums sums[kChunks];
};

// logits[k][e] is the 8x8 matrix of keys [8k, 8k + 8) and queries [8e, 8e + 8).
typedef float2 Logits[4][kEights];

TQ_INLINE void multiply_keys(const device uchar* keys, uint2 place,
                             const threadgroup Query::Four* staged, uint lane,
                             thread Logits& logits) {
  const device uchar* rows[4];
  TQ_UNROLL for (uint k = 0; k < 4; ++k) rows[k] = row_from(keys, place, 8 * k + row_of_lane(lane));
  for (uint unit = 0; unit < kKeyUnits; ++unit) {
    float4 queries[2 * kEights];
    TQ_UNROLL for (uint r = 0; r < 2 * kEights; ++r) {
      queries[r] = Query::widen(staged[staged_at(unit, r, lane)]);
    }
    TQ_UNROLL for (uint k = 0; k < 4; ++k) {
      const Piece key = Keys::piece(rows[k], 4 * unit + pair_of_lane(lane));
      TQ_UNROLL for (uint i = 0; i < 4; ++i) {
        TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
          const float2 query = float2(queries[2 * e][i], queries[2 * e + 1][i]);
          logits[k][e] = multiply_add(float2(key.low[i], key.high[i]), query, logits[k][e]);
        }
      }
    }
  }
}

TQ_INLINE void raise_maxima(const thread Logits& logits, thread Running& running) {
  TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
    const float2 before = running.maxima[e];
    const float2 own = max(max(logits[0][e], logits[1][e]), max(logits[2][e], logits[3][e]));
    const float2 after = max(before, column_maxima(own));
    const float2 shrink =
        float2(weight_of(before.x, usable(after.x)), weight_of(before.y, usable(after.y)));
    running.maxima[e] = after;
    running.totals[e] *= shrink;
    TQ_UNROLL for (uint i = 0; i < 8 * kChunks; ++i) running.sums[i / 8][e][i % 8] *= shrink;
  }
}

TQ_INLINE void add_values(const device uchar* values, uint2 place, uint first_piece, uint lane,
                          const thread Logits& logits, bool hides_any, thread Running& running) {
  TQ_UNROLL for (uint k = 0; k < 4; ++k) {
    float2 weights[kEights];
    TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
      const float2 logit = logits[k][e], maximum = running.maxima[e];
      weights[e] =
          float2(weight_of(logit.x, usable(maximum.x)), weight_of(logit.y, usable(maximum.y)));
      running.totals[e] += weights[e];
    }
    const device uchar* even = row_from(values, place, 8 * k + 2 * pair_of_lane(lane));
    const device uchar* odd = row_from(values, place, 8 * k + 2 * pair_of_lane(lane) + 1);
    TQ_UNROLL for (uint c = 0; c < kChunks; ++c) {
      const uint index = min(first_piece + 8 * c, kValuePieces - 1);
      Piece a = Values::piece(even, index), b = Values::piece(odd, index);
      if (hides_any) screen(a, b, logits[k], running.sums[c]);
      TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
        thread float2* sums = running.sums[c][e];
        TQ_UNROLL for (uint i = 0; i < 4; ++i) {
          sums[i] = multiply_add(float2(a.low[i], b.low[i]), weights[e], sums[i]);
          sums[i + 4] = multiply_add(float2(a.high[i], b.high[i]), weights[e], sums[i + 4]);
        }
      }
    }
  }
}

kernel void tq_attend(
    const device uchar* query [[buffer(0)]], const device uchar* keys [[buffer(1)]],
    const device uchar* values [[buffer(2)]], const device uchar* mask [[buffer(3)]],
    const device uchar* sinks [[buffer(4)]], const device uchar* table [[buffer(5)]],
    const device uchar* starts [[buffer(6)]], const device uchar* lengths [[buffer(7)]],
    device uchar* out [[buffer(8)]], device float* logsumexp [[buffer(9)]],
    device float* partials [[buffer(10)]], const device float* logit_offsets [[buffer(11)]],
    constant Attention& job [[buffer(12)]], constant Scaling& scaling [[buffer(13)]],
    uint3 group [[threadgroup_position_in_grid]], uint simdgroup [[simdgroup_index_in_threadgroup]],
    uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Query::Four all_staged[TQ_SIMDGROUPS * kStagedPerSimdgroup];

  const uint task = group.x * TQ_SIMDGROUPS + simdgroup, splits = uint(job.splits);
  if (task / splits >= job.tiles) return;
  // The last tiles see the most keys, so they start first.
  const uint tile = uint(job.tiles) - 1 - task / splits, split = task % splits;
  const uint kv_head = group.y / kSlices, line = row_of_lane(lane);
  const uint first_piece = group.y % kSlices * (TQ_SLICE / 8) + line;
  const Sequence sequence = job.table_type == kAbsent
                                ? dense_sequence(job, group.z, tile * 8 * kEights)
                                : paged_sequence(job, starts, lengths, tile, 8 * kEights);
  if (sequence.first_row >= sequence.rows) return;
  keys += kv_head * job.key_strides[1];
  values += kv_head * job.value_strides[1];

  threadgroup Query::Four* staged = all_staged + simdgroup * kStagedPerSimdgroup;
  QueryRow rows[2 * kEights];
  float offsets[2 * kEights];
  TQ_UNROLL for (uint r = 0; r < 2 * kEights; ++r) {
    rows[r] = query_row(job, sequence, kv_head, r / 2 * 8 + 2 * pair_of_lane(lane) + r % 2);
    offsets[r] =
        job.has_offsets ? logit_offsets[offset_of(job.out_strides, sequence, rows[r])] : 0.0f;
    const device uchar* numbers = query + offset_of(job.query_strides, sequence, rows[r]);
    for (uint unit = 0; unit < kKeyUnits; ++unit) {
      staged[staged_at(unit, r, lane)] =
          load_within<Query, Keys::kDim>(numbers, 32 * unit + 4 * line);
    }
  }

  // The splits share the keys that any row sees. All rows see [last_sees.x, first_sees.y).
  const int2 first_sees = visible_keys(job, sequence, query_row(job, sequence, 0, 0).query);
  const int2 last_sees =
      visible_keys(job, sequence, query_row(job, sequence, 0, 8 * kEights - 1).query);
  const int steps = (max(last_sees.y - first_sees.x, 0) + 31) / 32;
  const int share = 32 * ((steps + int(splits) - 1) / int(splits));
  const int begin = first_sees.x + int(split) * share, end = min(begin + share, last_sees.y);

  Running running = {};
  TQ_UNROLL for (uint e = 0; e < kEights; ++e) running.maxima[e] = float2(-INFINITY);
  bool is_sound = sequence.is_sound;
  for (int first = begin; first < end; first += 32) {
    const Place place = place_of(job, table, sequence.index, uint(min(first + int(lane), end - 1)));
    is_sound = is_sound && place.is_sound;
    Logits logits = {};
    multiply_keys(keys, place.key, staged, lane, logits);

    const bool may_hide =
        job.mask_type != kAbsent || first < last_sees.x || first + 32 > first_sees.y;
    uint hidden = 0;
    TQ_UNROLL for (uint r = 0; r < 2 * kEights; ++r) {
      TQ_UNROLL for (uint k = 0; k < 4; ++k) {
        float logit = (logits[k][r / 2][r % 2] + offsets[r]) * scaling.gain;
        if (scaling.softcap != 0.0f) logit = scaling.softcap * precise::tanh(logit);
        if (may_hide) {
          const float added =
              added_to_logit(job, mask, sequence, rows[r], first + int(8 * k + line));
          logit = added == -INFINITY ? added : logit + added;
          hidden += uint(added == -INFINITY);
        }
        logits[k][r / 2][r % 2] = logit;
      }
    }
    if (may_hide) hidden = simd_sum(hidden);
    if (hidden == 32 * 8 * kEights) continue;
    raise_maxima(logits, running);
    add_values(values, place.value, first_piece, lane, logits, hidden > 0, running);
  }

  const float poison = simd_all(is_sound) ? 0.0f : NAN;
  TQ_UNROLL for (uint e = 0; e < kEights; ++e) {
    running.totals[e] = column_sums(running.totals[e]) + poison;
  }
  TQ_UNROLL for (uint r = 0; r < 2 * kEights; ++r) {
    if (!rows[r].exists) continue;
    const long row = offset_of(job.out_strides, sequence, rows[r]);
    const float maximum = running.maxima[r / 2][r % 2], total = running.totals[r / 2][r % 2];
    const Ending ending = end_softmax(maximum, total, sink_of(sinks, rows[r].head, job.sinks_type));
    const long partial = (row * splits + split) * (kPartialHeader + Values::kDim);
    if (first_piece == 0 && splits == 1) logsumexp[row] = ending.logsumexp;
    if (first_piece == 0 && splits > 1) {
      partials[partial] = maximum;
      partials[partial + 1] = total;
    }
    TQ_UNROLL for (uint i = 0; i < 8 * kChunks; ++i) {
      const uint column = 8 * first_piece + i / 8 * 64 + i % 8;
      const float sum = running.sums[i / 8][r / 2][i % 8][r % 2];
      if (column >= Values::kDim) continue;
      if (splits == 1) {
        store_float(out, row * Values::kDim + column, job.out_type, sum * ending.factor);
      } else {
        partials[partial + kPartialHeader + column] = sum;
      }
    }
  }
}
