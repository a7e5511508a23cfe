// Compiles the encoders of cpu/formats/ for one instruction set.

// Fusing multiplies and adds where the CPU can would make the bytes depend on it.
#if defined(__clang__)
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include "cpu/quantize/kernels/encode_blocks.h"

#include "cpu/quantize/kernels/weighted.h"
#include "generated/cpu_formats.h"

namespace tq::TQ_ISA {
namespace quantize {
namespace {

// Transposes kLanes blocks at a time into lanes and back. Spare lanes repeat the last block.
template <FormatId Id>
void encode_all(const float* weights, int64_t blocks, uint8_t* data) {
  constexpr int kBlock = format_of(Id).block, kBytes = format_of(Id).block_bits / 8;
  for (int64_t first = 0; first < blocks; first += kLanes) {
    const int count = blocks - first < kLanes ? blocks - first : kLanes;
    Floats x[kBlock];
    Ints bytes[kBytes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* block = weights + (first + (lane < count ? lane : count - 1)) * kBlock;
      for (int i = 0; i < kBlock; ++i) x[i][lane] = block[i];
    }
    encode<Id>({x, nullptr}, ByteWriter(bytes));
    for (int lane = 0; lane < count; ++lane) {
      uint8_t* block = data + (first + lane) * kBytes;
      for (int i = 0; i < kBytes; ++i) block[i] = static_cast<uint8_t>(bytes[i][lane]);
    }
  }
}

// The lanes hold the same columns of kLanes rows, and so share an objective.
template <FormatId Id>
void encode_rows(const WeightedRows& rows) {
  constexpr int kBlock = format_of(Id).block, kBytes = format_of(Id).block_bits / 8;
  const int64_t blocks = rows.objective.columns / kBlock;
  for (int64_t first = 0; first < rows.count; first += kLanes) {
    const int count = rows.count - first < kLanes ? rows.count - first : kLanes;
    for (int64_t column = 0; column < blocks; ++column) {
      Objective objective = rows.objective;
      objective.importance += column * kBlock;
      const auto block = [&](int lane) { return (first + lane) * blocks + column; };
      Floats x[kBlock];
      Ints bytes[kBytes];
      for (int lane = 0; lane < kLanes; ++lane) {
        const float* weights = rows.weights + block(lane < count ? lane : count - 1) * kBlock;
        for (int i = 0; i < kBlock; ++i) x[i][lane] = weights[i];
      }
      encode<Id>({x, &objective}, ByteWriter(bytes));
      for (int lane = 0; lane < count; ++lane) {
        float* errors = rows.weights + block(lane) * kBlock;
        uint8_t* data = rows.data + block(lane) * kBytes;
        for (int i = 0; i < kBlock; ++i) errors[i] = x[i][lane];
        for (int i = 0; i < kBytes; ++i) data[i] = static_cast<uint8_t>(bytes[i][lane]);
      }
    }
  }
}

}  // namespace
}  // namespace quantize

void encode_blocks(FormatId format, const float* weights, int64_t blocks, uint8_t* data) {
#define TQ_ENCODE(name) \
  if (format == FormatId::name) quantize::encode_all<FormatId::name>(weights, blocks, data);
  TQ_ENCODED_FORMATS(TQ_ENCODE)
#undef TQ_ENCODE
}

void encode_weighted(FormatId format, const WeightedRows& rows) {
#define TQ_ENCODE(name) \
  if (format == FormatId::name) quantize::encode_rows<FormatId::name>(rows);
  TQ_ENCODED_FORMATS(TQ_ENCODE)
#undef TQ_ENCODE
}

}  // namespace tq::TQ_ISA
