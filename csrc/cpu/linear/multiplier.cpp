#include "cpu/linear/multiplier.h"

#include <algorithm>
#include <cstring>

#include "cpu/scratch.h"

namespace tq::cpu {
namespace {

const Product& choose_product(const FormatKernels& format, DType input, bool int8) {
  if (int8) return format.int8;
  const bool bfloats = input == DType::bf16 && format.bfloats_pay && format.bfloats_pay();
  return bfloats ? format.bfloats : format.floats;
}

int decode_rows(int64_t panel_bytes) {
  const int64_t panels = ceil_div(kStreamBytes, std::max<int64_t>(panel_bytes, 1));
  return std::min<int64_t>(kStreams * panels * kPanelRows, kMaxDecodeRows);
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
      last_blocks_(ceil_div(columns, product_.block) - (chunks_ - 1) * chunk_blocks_),
      decode_rows_(decode_rows(panel_bytes_)) {}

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

// The rows of a layer that a call of `project` covers, and where they go.
struct Multiplier::Output {
  const Layer& layer;
  int64_t first_row;
  int64_t end_row;
  Rows y;
};

struct alignas(64) Multiplier::Band {
  uint8_t expanded[kMaxExpandedBytes];
  float sums[kMaxSpanTokens * kBandRows];
};

// Writes the sums of rows [top, top + height), as far as those belong to the output.
class Multiplier::TileWriter {
 public:
  TileWriter(const Multiplier& multiplier, const Output& output, int64_t top, int height)
      : multiplier_(multiplier),
        output_(output),
        top_(top),
        first_(std::max(top, output.first_row)),
        width_(std::min(top + height, output.end_row) - first_) {
    if (const Layer& layer = output.layer; layer.bias && width_ > 0) {
      multiplier.kernels_.to_floats(advanced(layer.bias, layer.bias_dtype, first_),
                                    layer.bias_dtype, width_, bias_);
    }
  }

  // sums: (the span's tokens, stride).
  void write(const float* sums, int stride, int token, int count) const {
    const Layer& layer = output_.layer;
    const Rows y = output_.y.from(token, first_ - output_.first_row);
    multiplier_.kernels_.finish(
        {.sums = sums + token * stride + (first_ - top_),
         .sums_stride = stride,
         .scales = layer.weight.scales ? layer.weight.scales + first_ : nullptr,
         .bias = layer.bias ? bias_ : nullptr,
         .rows = count,
         .columns = width_,
         .y = y.data,
         .y_stride = y.stride,
         .y_index = y.index,
         .dtype = y.dtype});
  }

 private:
  const Multiplier& multiplier_;
  const Output& output_;
  int64_t top_, first_, width_;
  alignas(64) float bias_[std::max(kMaxTileRows, kMaxDecodeRows)];
};

// Cuts the panels into streams of equal length, as far as they go, and takes a panel of each at
// once.
void Multiplier::decode_panels(const Output& output, int64_t top, int panels, Tokens tokens,
                               Span span) const {
  const Product::Decode kernel = product_.decode[span.count - 1];
  const uint8_t* first = output.layer.weight.packed + top / kPanelRows * panel_bytes_;
  const int length = ceil_div(panels, kStreams), rows = panels * kPanelRows;
  alignas(64) float sums[kMaxDecodeTokens * kDecodeSumsStride];
  for (int t = 0; t < span.count; ++t) std::fill_n(sums + t * kDecodeSumsStride, rows, 0.0f);
  Streams streams{first, length * panel_bytes_, kStreams, 0, length * kPanelRows};
  for (int panel = 0; panel < length; ++panel) {
    while (panel + (streams.count - 1) * length >= panels) --streams.count;
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      streams.position = panel * panel_bytes_ + chunk * chunk_bytes_;
      kernel(streams, blocks_in(chunk), chunk_of(tokens, chunk, span.first),
             sums + panel * kPanelRows);
    }
  }
  TileWriter(*this, output, top, rows).write(sums, kDecodeSumsStride, 0, span.count);
}

// Expands one chunk of a tile into L1 and runs all the tokens past it. Meanwhile the kernels fetch
// the packed bytes at `next`, so that memory and arithmetic overlap even at few tokens. Sums are
// written as soon as they are whole, so that those stores overlap with arithmetic too.
void Multiplier::prefill_chunk(const Output& output, int64_t top, int64_t chunk, uintptr_t next,
                               Tokens tokens, Span span, uint8_t* expanded, float* sums) const {
  const int panels = panel_count(std::min<int64_t>(tile_rows(), output.end_row - top));
  const uint8_t* tile = output.layer.weight.packed + top / kPanelRows * panel_bytes_;
  const uint8_t* sources[kMaxTilePanels];
  for (int p = 0; p < product_.tile_panels; ++p) {
    // A tile that lacks a panel repeats its last, and nobody reads those sums.
    sources[p] = tile + std::min(p, panels - 1) * panel_bytes_ + chunk * chunk_bytes_;
  }
  const int blocks = blocks_in(chunk);
  Lookahead ahead{next, panel_bytes_, 1};
  const uintptr_t end = next + chunk_bytes_;
  product_.expand(sources, blocks, expanded, ahead);

  const bool is_last = chunk + 1 == chunks_;
  const TileWriter writer(*this, output, top, is_last ? tile_rows() : 0);
  const int calls = ceil_div(span.count, product_.tile_tokens);
  const int fewest = span.count / calls, longer_calls = span.count % calls;
  const int intervals = calls * (blocks * product_.block / kFetchInterval);
  const int pace = ceil_div(end - std::min(ahead.address, end), 64 * intervals);
  for (int call = 0, token = 0; call < calls; ++call) {
    const int taken = fewest + (call < longer_calls);
    ahead.lines = ahead.address < end ? pace : 0;
    product_.prefill[taken - 1](expanded, blocks, chunk_of(tokens, chunk, span.first + token),
                                sums + token * tile_rows(), ahead);
    if (is_last) writer.write(sums, tile_rows(), token, taken);
    token += taken;
  }
}

// Takes the tiles of a band through each chunk in turn, so that all but the first find that chunk
// of the tokens in L2.
void Multiplier::prefill_band(const Output& output, int64_t top, int panels, Tokens tokens,
                              Span span) const {
  const int tiles = ceil_div(panels, product_.tile_panels), tile_sums = span.count * tile_rows();
  auto& [expanded, sums] = thread_buffer<Band>();
  std::memset(sums, 0, sizeof(float) * tiles * tile_sums);
  const auto band =
      reinterpret_cast<uintptr_t>(output.layer.weight.packed) + top / kPanelRows * panel_bytes_;
  const int64_t tile_bytes = product_.tile_panels * panel_bytes_;
  for (int t = 0; t < tiles && chunks_ == 0; ++t) {
    TileWriter(*this, output, top + t * tile_rows(), tile_rows())
        .write(sums, tile_rows(), 0, span.count);
  }
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    for (int t = 0; t < tiles; ++t) {
      int64_t next = (t + 1) * tile_bytes + chunk * chunk_bytes_;
      if (t + 1 == tiles)
        next = chunk + 1 < chunks_ ? (chunk + 1) * chunk_bytes_ : tiles * tile_bytes;
      prefill_chunk(output, top + t * tile_rows(), chunk, band + next, tokens, span, expanded,
                    sums + t * tile_sums);
    }
  }
}

void Multiplier::project(const Layer& layer, int64_t row, int64_t rows, Tokens tokens, Span span,
                         Rows y) const {
  const Output output{layer, row, row + rows, y};
  const int height = span.decode ? decode_rows_ : band_rows(span.count);
  for (int64_t top = row - row % kPanelRows; top < output.end_row; top += height) {
    const int panels = panel_count(std::min<int64_t>(height, output.end_row - top));
    if (span.decode) {
      decode_panels(output, top, panels, tokens, span);
    } else {
      prefill_band(output, top, panels, tokens, span);
    }
  }
}

}  // namespace tq::cpu
