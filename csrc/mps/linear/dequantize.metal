// Decodes rows of TQ_FORMAT: all of a weight or a cache, or those that `ids` name.
//
// A simdgroup takes a row, and a lane eight adjacent weights at a time. An id outside the rows
// gives a row of NaN.
#include "formats/fpx.h"
#include "generated/formats.h"

typedef TQ_FORMAT Format;

struct Decoding {
  RowLayout source;
  long source_rows, rows, columns;
  long has_scales, ids_type, out_type;
};

kernel void tq_dequantize(const device uchar* data [[buffer(0)]],
                          const device float* scales [[buffer(1)]],
                          const device uchar* ids [[buffer(2)]], device uchar* out [[buffer(3)]],
                          constant Decoding& job [[buffer(4)]],
                          uint3 group [[threadgroup_position_in_grid]],
                          uint simdgroup [[simdgroup_index_in_threadgroup]],
                          uint lane [[thread_index_in_simdgroup]]) {
  const uint target = group.y * TQ_SIMDGROUPS + simdgroup, columns = uint(job.columns);
  if (target >= job.rows) return;
  const long id = job.ids_type == kAbsent ? long(target) : load_index(ids, target, job.ids_type);
  const long first = target * job.columns;
  if (id < 0 || id >= job.source_rows) {
    for (uint i = lane; i < columns; i += kLanes) store_float(out, first + i, job.out_type, NAN);
    return;
  }
  const device uchar* row = data + row_offset(job.source, uint(id));
  const float scale = job.has_scales ? scales[id] : 1.0f;
  for (uint index = lane; index / 4 * 32 < columns; index += kLanes) {
    const uint unit = index / 4, run = index / 2 % 2, part = index % 2;
    const Piece piece = weights_of<Format>(row, unit, run, part);
    const uint column = first_column<Format>(unit, run) + 8 * part;
    TQ_UNROLL for (uint i = 0; i < 8; ++i) {
      const float weight = i < 4 ? piece.low[i % 4] : piece.high[i % 4];
      if (column + i < columns) store_float(out, first + column + i, job.out_type, weight * scale);
    }
  }
}
