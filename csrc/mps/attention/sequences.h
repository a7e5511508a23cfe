// Which queries and keys a task of attention has, in a dense batch or in a paged one.
//
// The rows of a sequence and a KV head are its queries, each with all the heads of its group. So a
// tile of rows spans few positions, and heads that share keys read them once.
#pragma once

#include "elements.h"

enum Causal { kNotCausal, kUpperLeft, kLowerRight };

// A dense batch entry is a block of its own. A paged query is one batch entry of all the tokens.
struct Attention {
  long sequences, group, queries, keys;  // paged: all the tokens, and the most keys in the table
  long tiles, splits, causal, window;
  long query_strides[3], key_strides[3], value_strides[3];  // batch or block, head, position
  long out_strides[3], out_type, sinks_type;                // in rows
  long mask_type, mask_strides[4];                          // in elements
  long table_type, starts_type, lengths_type;               // absent unless paged
  long table_strides[2], block_size, blocks;
  long has_offsets;  // they lie as the logsumexp does
};

struct Sequence {
  uint index, batch;
  uint first_query, rows, first_row;  // first_row is the tile's
  int keys, first_position;
  bool is_sound;  // else its results are NaN
};

TQ_INLINE Sequence dense_sequence(constant Attention& job, uint index, uint first_row) {
  const int first_position = job.causal == kLowerRight ? int(job.keys - job.queries) : 0;
  return {index,         index,          0,   uint(job.queries * job.group), first_row,
          int(job.keys), first_position, true};
}

TQ_INLINE uint start_of(constant Attention& job, const device uchar* starts, uint index) {
  const long start = load_index(starts, index, job.starts_type);
  return uint(start < 0 ? 0 : start > job.queries ? long(job.queries) : start);
}

// Sequence n's tiles begin at its first row / tile_rows + n, which leaves room for every last,
// partial tile. So the host need not know the lengths, and a search finds a tile's sequence.
TQ_INLINE Sequence paged_sequence(constant Attention& job, const device uchar* starts,
                                  const device uchar* lengths, uint tile, uint tile_rows) {
  const uint group = uint(job.group);
  uint index = 0;
  for (uint end = uint(job.sequences); end - index > 1;) {
    const uint middle = (index + end) / 2;
    if (start_of(job, starts, middle) * group / tile_rows + middle <= tile) {
      index = middle;
    } else {
      end = middle;
    }
  }
  const uint start = start_of(job, starts, index), first_tile = start * group / tile_rows + index;
  const uint queries =
      tile < first_tile ? 0u : max(start_of(job, starts, index + 1), start) - start;
  const long given = load_index(lengths, index, job.lengths_type);
  const bool is_sound = given >= queries && given <= job.keys;
  const int keys = is_sound ? int(given) : 0;
  return {index,
          0,
          start,
          queries * group,
          (tile - first_tile) * tile_rows,
          keys,
          keys - int(queries),
          is_sound};
}

// The keys [x, y) that a query sees, leaving the mask aside.
TQ_INLINE int2 visible_keys(constant Attention& job, Sequence sequence, uint query) {
  if (job.causal == kNotCausal) return int2(0, sequence.keys);
  const int end = sequence.first_position + int(query) + 1;
  return int2(job.window == 0 ? 0 : max(end - int(job.window), 0), min(end, sequence.keys));
}

// Where a key and its value lie, as words that can be shuffled.
struct Place {
  uint2 key, value;
  bool is_sound;
};

TQ_INLINE Place place_of(constant Attention& job, const device uchar* table, uint sequence,
                         uint key) {
  long block = sequence;
  bool is_sound = true;
  if (job.table_type != kAbsent) {
    const long entry =
        sequence * job.table_strides[0] + key / uint(job.block_size) * job.table_strides[1];
    block = load_index(table, entry, job.table_type);
    key %= uint(job.block_size);
    is_sound = block >= 0 && block < job.blocks;
    if (!is_sound) block = 0;
  }
  return {as_type<uint2>(block * job.key_strides[0] + key * job.key_strides[2]),
          as_type<uint2>(block * job.value_strides[0] + key * job.value_strides[2]), is_sound};
}

// The row whose place lane `holder` found.
TQ_INLINE const device uchar* row_from(const device uchar* rows, uint2 place, uint holder) {
  return rows + as_type<long>(simd_shuffle(place, ushort(holder)));
}
