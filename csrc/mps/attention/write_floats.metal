// Stores rows in f32, f16 or bf16. A number that the cast would make infinite becomes NaN, which
// no softcap hides.
#include "attention/write.h"

kernel void tq_write_floats(const device uchar* source [[buffer(0)]],
                            const device uchar* slots [[buffer(1)]],
                            device uchar* target [[buffer(2)]], constant Writing& job [[buffer(3)]],
                            uint3 position [[thread_position_in_grid]]) {
  const uint column = position.x, row = position.y;
  const long offset = target_offset(job, slots, row);
  if (column >= job.columns || offset < 0) return;
  const float value = load_float(source + row_offset(job.source, row), column, job.source_type);
  const uint size = as_type<uint>(value) & 0x7fffffffu, infinity = 0x7f800000u;
  const uint too_large = job.target_type == kFloat16    ? 0x477ff000u
                         : job.target_type == kBfloat16 ? 0x7f7f8000u
                                                        : infinity;
  store_float(target + offset, column, job.target_type,
              size >= too_large && size < infinity ? NAN : value);
}
