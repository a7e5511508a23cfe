// A KV format as numbers that a kernel reads when it runs. Its branches on them are uniform, and
// no kernel is compiled once for each format, let alone for each pairing.
#pragma once

#include "cuda/formats/common/layouts.h"
#include "formats/kv_formats.h"

namespace tq::cuda::attention {

// The one KV format whose codes index a table, which kernels hold as constants.
inline constexpr FormatId kTableFormat = [] {
  FormatId found{};
  for (const KvFormat& format : kKvFormats) {
    if (!format.is_quantized || !ggml::layout_of(format.blocks).table.exists()) continue;
    if (found != FormatId{}) throw "a second table needs a branch of its own in the kernels";
    found = format.blocks;
  }
  return found;
}();

struct RowFormat {
  bool is_quantized;
  DType dtype;    // unless quantized
  int run_bytes;  // of 32 numbers
  int row_bytes;
  int dim;
  // The rest is for blocks, which begin with an FP16 scale.
  bool has_offset;  // an FP16 after the scale
  bool has_table;   // kTableFormat's
  int code_bits;
  int codes_at, high_bits_at;
  int zero;  // what an unsigned byte of BlockCodes is too large by

  static constexpr RowFormat of(KvFormatId id, int dim) {
    const KvFormat& format = kKvFormats[static_cast<int>(id)];
    RowFormat row{format.is_quantized, format.dtype, format.block_bytes,
                  dim * format.block_bytes / kKvBlock, dim};
    if (!format.is_quantized) return row;
    const ggml::Layout d = ggml::layout_of(format.blocks);
    row.has_offset = d.has_offsets();
    row.has_table = d.table.exists();
    row.code_bits = d.code.bits();
    row.codes_at = d.code.low.offset;
    row.high_bits_at = d.code.high.offset;
    row.zero = row.has_table || row.code_bits == 8 ? 128 : d.code.zero;
    return row;
  }
};

}  // namespace tq::cuda::attention
