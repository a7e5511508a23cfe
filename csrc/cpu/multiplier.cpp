#include "cpu/multiplier.h"

#include <algorithm>
#include <cstring>

namespace tq::cpu {

Multiplier::Multiplier(const KernelTable& kernels, const Format& format, int64_t columns, bool int8)
    : kernels_(kernels),
      product_(int8 ? kernels.format(format.id).int8 : kernels.format(format.id).floats),
      columns_(columns),
      chunks_(ceil_div(columns, product_.chunk)),
      panel_bytes_(panel_bytes(format, columns)),
      chunk_bytes_(panel_bytes(format, product_.chunk)),
      chunk_blocks_(product_.chunk / product_.block),
      last_blocks_(ceil_div(columns, product_.block) - (chunks_ - 1) * chunk_blocks_) {}

double Multiplier::work(int64_t rows, int64_t tokens) const {
  constexpr double kTokensPerRead = 4;  // multiplying by this many takes as long as the read
  return static_cast<double>(rows) * columns_ * std::max(1.0, tokens / kTokensPerRead);
}

int Multiplier::blocks_in(int64_t chunk) const {
  return chunk + 1 < chunks_ ? chunk_blocks_ : last_blocks_;
}

uint8_t* Multiplier::chunk_of(Tokens tokens, int64_t chunk, int64_t index) const {
  return tokens.data + (chunk * tokens.count + index) * product_.token_bytes;
}

void Multiplier::prepare(const void* x, DType dtype, Tokens tokens, int64_t index) const {
  alignas(64) float values[kMaxChunk];
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const int64_t start = chunk * product_.chunk;
    const int count = std::min<int64_t>(product_.chunk, columns_ - start);
    const int blocks = blocks_in(chunk);
    kernels_.to_floats(static_cast<const char*>(x) + start * size_of(dtype), dtype, count, values);
    std::fill(values + count, values + blocks * product_.block, 0.0f);
    product_.prepare(values, blocks, chunk_of(tokens, chunk, index));
  }
}

void Multiplier::multiply(const Weight& weight, int64_t row, int rows, Tokens tokens, int64_t first,
                          int count, bool decode, float* sums) const {
  const uint8_t* tile = weight.packed + row / kPanelRows * panel_bytes_;
  const int panels = panel_count(rows);
  std::memset(sums, 0, sizeof(float) * count * tile_rows());
  if (!decode) return prefill_tile(tile, panels, tokens, first, count, sums);
  for (int p = 0; p < panels; ++p) {
    decode_panel(tile + p * panel_bytes_, tokens, first, count, sums + p * kPanelRows);
  }
}

void Multiplier::decode_panel(const uint8_t* panel, Tokens tokens, int64_t first, int count,
                              float* sums) const {
  const Product::Decode kernel = product_.decode[count - 1];
  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    kernel(panel + chunk * chunk_bytes_, blocks_in(chunk), chunk_of(tokens, chunk, first), sums);
  }
}

// Expands each chunk into L1 and runs all the tokens past it. Meanwhile the kernels fetch the next
// chunk, or the start of the next tile, so that memory and arithmetic overlap even at few tokens.
void Multiplier::prefill_tile(const uint8_t* tile, int panels, Tokens tokens, int64_t first,
                              int count, float* sums) const {
  alignas(64) uint8_t expanded[kMaxExpandedBytes];
  const int calls = ceil_div(count, product_.tile_tokens);
  const int fewest = count / calls, longer_calls = count % calls;
  const int steps = product_.chunk / 32;
  const int lines = ceil_div(chunk_bytes_, 64 * steps * calls);

  for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
    const int blocks = blocks_in(chunk);
    const int64_t next =
        chunk + 1 < chunks_ ? (chunk + 1) * chunk_bytes_ : product_.tile_panels * panel_bytes_;
    const uint8_t* sources[kMaxTilePanels];
    Lookahead ahead;
    for (int p = 0; p < product_.tile_panels; ++p) {
      // A tile that lacks a panel repeats its last, and nobody reads those sums.
      const uint8_t* panel = tile + std::min(p, panels - 1) * panel_bytes_;
      sources[p] = panel + chunk * chunk_bytes_;
      ahead.panels[p] = panel + next;
    }
    product_.expand(sources, blocks, expanded);

    const int fetched_by_call = 64 * lines * (blocks * product_.block / 32);
    const uint8_t* x = chunk_of(tokens, chunk, first);
    float* out = sums;
    for (int call = 0; call < calls; ++call) {
      const int taken = fewest + (call < longer_calls);
      ahead.lines = call * fetched_by_call < chunk_bytes_ ? lines : 0;
      product_.prefill[taken - 1](expanded, blocks, x, out, ahead);
      for (int p = 0; p < product_.tile_panels; ++p) ahead.panels[p] += fetched_by_call;
      x += taken * product_.token_bytes;
      out += taken * tile_rows();
    }
  }
}

}  // namespace tq::cpu
