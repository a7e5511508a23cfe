// The table of formats that keys and values are stored in. A row is one head at one position.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/dtype.h"
#include "formats/formats.h"

namespace tq {

// A row is plain numbers of the DType of that name, or blocks of the weight format of that name.
#define TQ_KV_FLOAT_FORMATS(X) X(f32) X(f16) X(bf16)
#define TQ_KV_FORMATS(X) TQ_KV_FLOAT_FORMATS(X) TQ_KV_BLOCK_FORMATS(X)

enum class KvFormatId {
#define TQ_ID(name) name,
  TQ_KV_FORMATS(TQ_ID)
#undef TQ_ID
};

struct KvFormat {
  KvFormatId id;
  std::string_view name;
  int block_bytes;  // of kKvBlock numbers
  bool is_quantized;
  DType dtype;      // unless quantized
  FormatId blocks;  // if quantized
};

inline constexpr KvFormat kKvFormats[] = {
#define TQ_FLOATS(name) \
  {KvFormatId::name, #name, kKvBlock * size_of(DType::name), false, DType::name, {}},
#define TQ_BLOCKS(name) \
  {KvFormatId::name, #name, format_of(FormatId::name).block_bits / 8, true, {}, FormatId::name},
    TQ_KV_FLOAT_FORMATS(TQ_FLOATS) TQ_KV_BLOCK_FORMATS(TQ_BLOCKS)
#undef TQ_FLOATS
#undef TQ_BLOCKS
};

constexpr const KvFormat& float_format(DType dtype) {
  const KvFormatId id = dtype == DType::f32   ? KvFormatId::f32
                        : dtype == DType::f16 ? KvFormatId::f16
                                              : KvFormatId::bf16;
  return kKvFormats[static_cast<int>(id)];
}

}  // namespace tq
