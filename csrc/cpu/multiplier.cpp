#include "cpu/multiplier.h"

#include <algorithm>
#include <cstring>

namespace tq::cpu {
namespace {

const Product& choose_product(const FormatKernels& format, DType input, bool int8) {
  if (int8) return format.int8;
  const bool bfloats = input == DType::bf16 && format.bfloats_pay && format.bfloats_pay();
  return bfloats ? format.bfloats : format.floats;
}

}  // namespace

Multiplier::Multiplier(const KernelTable& kernels, const Format& format, int64_t columns,
                       DType input, bool int8)
    : kernels_(kernels),
      input_(input),
      product_(choose_product(kernels.format(format.id), input, int8)),
      columns_(columns),
      chunks_(ceil_div(columns, product_.chunk)),
      panel_bytes_(panel_bytes(format, columns)),
      chunk_bytes_(panel_bytes(format, product_.chunk)),
      chunk_blocks_(product_.chunk / product_.block),
      last_blocks_(ceil_div(columns, product_.block) - (chunks_ - 1) * chunk_blocks_) {}

double Multiplier::work(int64_t rows, int64_t tokens) const {
  constexpr double kTokensPerRead = 8;  // multiplying by this many takes about as long as the read
  return static_cast<double>(rows) * columns_ * (1 + tokens / kTokensPerRead);
}

void Multiplier::prepare(const void* x, Tokens tokens, int64_t index) const {
  alignas(64) float converted[kMaxChunk];
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const int64_t start = chunk * product_.chunk;
    const int count = std::min<int64_t>(product_.chunk, columns_ - start);
    const int blocks = blocks_in(chunk), padded = blocks * product_.block;
    const void* values = advanced(x, input_, start);
    if (input_ != DType::f32 || count < padded) {
      kernels_.to_floats(values, input_, count, converted);
      std::fill(converted + count, converted + padded, 0.0f);
      values = converted;
    }
    product_.prepare(static_cast<const float*>(values), blocks, chunk_of(tokens, chunk, index));
  }
}

void Multiplier::prepare_all(const Threads& threads, const void* x, Tokens tokens) const {
  constexpr double kWorkPerValue = 8;
  for_each_task(threads, tokens.count, kWorkPerValue * tokens.count * columns_,
                [&](int64_t i) { prepare(advanced(x, input_, i * columns_), tokens, i); });
}

void Multiplier::copy(Tokens from, int64_t from_index, Tokens to, int64_t to_index) const {
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    std::memcpy(chunk_of(to, chunk, to_index), chunk_of(from, chunk, from_index),
                product_.token_bytes);
  }
}

void Multiplier::decode_tile(const uint8_t* tile, int panels, Tokens tokens, Span span,
                             float* sums) const {
  const Product::Decode kernel = product_.decode[span.count - 1];
  for (int p = 0; p < panels; ++p) {
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      kernel(tile + p * panel_bytes_ + chunk * chunk_bytes_, blocks_in(chunk),
             chunk_of(tokens, chunk, span.first), sums + p * kPanelRows);
    }
  }
}

// Expands each chunk into L1 and runs all the tokens past it. Meanwhile the kernels fetch the next
// chunk, or the start of the next tile, so that memory and arithmetic overlap even at few tokens.
// done(token, count) is called as soon as some tokens' sums are whole, so that its stores overlap
// with arithmetic too.
template <class Done>
void Multiplier::prefill_tile(const uint8_t* tile, int panels, Tokens tokens, Span span,
                              float* sums, const Done& done) const {
  alignas(64) uint8_t expanded[kMaxExpandedBytes];
  const int calls = ceil_div(span.count, product_.tile_tokens);
  const int fewest = span.count / calls, longer_calls = span.count % calls;

  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const bool last = chunk + 1 == chunks_;
    const int blocks = blocks_in(chunk);
    const uint8_t* sources[kMaxTilePanels];
    for (int p = 0; p < product_.tile_panels; ++p) {
      // A tile that lacks a panel repeats its last, and nobody reads those sums.
      sources[p] = tile + std::min(p, panels - 1) * panel_bytes_ + chunk * chunk_bytes_;
    }
    const int64_t next = last ? product_.tile_panels * panel_bytes_ : (chunk + 1) * chunk_bytes_;
    Lookahead ahead{reinterpret_cast<uintptr_t>(tile) + next, panel_bytes_, 1};
    const uintptr_t end = ahead.address + chunk_bytes_;
    product_.expand(sources, blocks, expanded, ahead);

    const int intervals = calls * (blocks * product_.block / kFetchInterval);
    const int pace = ceil_div(end - std::min(ahead.address, end), 64 * intervals);
    for (int call = 0, token = 0; call < calls; ++call) {
      const int taken = fewest + (call < longer_calls);
      ahead.lines = ahead.address < end ? pace : 0;
      product_.prefill[taken - 1](expanded, blocks, chunk_of(tokens, chunk, span.first + token),
                                  sums + token * tile_rows(), ahead);
      if (last) done(token, taken);
      token += taken;
    }
  }
}

void Multiplier::project(const Layer& layer, int64_t row, int64_t rows, Tokens tokens, Span span,
                         Rows y) const {
  alignas(64) float sums[kMaxSpanTokens * kMaxTileRows], bias[kMaxTileRows];
  const Weight& weight = layer.weight;
  const int64_t end = row + rows;
  for (int64_t top = row - row % kPanelRows; top < end; top += tile_rows()) {
    const int64_t first = std::max(top, row), width = std::min(top + tile_rows(), end) - first;
    if (layer.bias) {
      kernels_.to_floats(advanced(layer.bias, layer.bias_dtype, first), layer.bias_dtype, width,
                         bias);
    }
    const auto done = [&](int token, int count) {
      const Rows out = y.from(token, first - row);
      kernels_.finish({.sums = sums + token * tile_rows() + (first - top),
                       .sums_stride = tile_rows(),
                       .scales = weight.scales ? weight.scales + first : nullptr,
                       .bias = layer.bias ? bias : nullptr,
                       .rows = count,
                       .columns = width,
                       .y = out.data,
                       .y_stride = out.stride,
                       .y_index = out.index,
                       .dtype = out.dtype});
    };

    const uint8_t* tile = weight.packed + top / kPanelRows * panel_bytes_;
    const int panels = panel_count(first + width - top);
    std::memset(sums, 0, sizeof(float) * span.count * tile_rows());
    if (chunks_ == 0) {
      done(0, span.count);
    } else if (span.decode) {
      decode_tile(tile, panels, tokens, span, sums);
      done(0, span.count);
    } else {
      prefill_tile(tile, panels, tokens, span, sums, done);
    }
  }
}

}  // namespace tq::cpu
