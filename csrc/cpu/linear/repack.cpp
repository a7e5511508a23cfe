#include "cpu/linear/repack.h"

#include <algorithm>
#include <cstring>

#include "cpu/scratch.h"

namespace tq::cpu {
namespace {

// Calls task(offset of the panel's bytes, its first row in the whole stack, its rows).
template <class Task>
void for_each_panel(const Machine& machine, const Stack& stack, int panels_a_task,
                    const Task& task) {
  if (stack.columns == 0) return;
  const int task_rows = panels_a_task * kPanelRows;
  const int64_t tasks = ceil_div(stack.rows, task_rows);
  const int64_t bytes = panel_bytes(stack.format, stack.columns);
  const double work = 4.0 * stack.matrices * stack.rows * stack.columns;
  for_each_task(machine.threads, stack.matrices * tasks, work, [&](int64_t i) {
    const int64_t matrix = i / tasks, row = i % tasks * task_rows;
    task((matrix * panel_count(stack.rows) + row / kPanelRows) * bytes, matrix * stack.rows + row,
         static_cast<int>(std::min<int64_t>(task_rows, stack.rows - row)));
  });
}

// Calls move(offset in the canonical block, offset in the packed block, width) for each field of
// one row. The width is a constant in each call, so that a copy is one instruction.
template <class Move>
void for_each_field(const FormatKernels& format, int row, const Move& move) {
  int offset = 0;
  const auto run = [&](int width, int count) {
    for (; count > 0; --count, offset += width) {
      move(offset, offset * kPanelRows + row * width, width);
    }
  };
  for (const Fields& fields : format.fields) {
    if (fields.width == 4) run(4, fields.count);
    if (fields.width == 2) run(2, fields.count);
    if (fields.width == 1) run(1, fields.count);
  }
}

}  // namespace

void pack(const Machine& machine, const Stack& stack, const uint8_t* canonical, uint8_t* packed) {
  const FormatKernels& format = machine.kernels.format(stack.format.id);
  const int64_t row_bytes = stack.format.row_bytes(stack.columns);
  const int bytes = block_bytes(stack.format);
  for_each_panel(machine, stack, 1, [&](int64_t panel, int64_t first_row, int rows) {
    for (int64_t start = 0; start < row_bytes; start += bytes) {
      uint8_t* block = packed + panel + start * kPanelRows;
      if (rows < kPanelRows) std::memset(block, 0, bytes * kPanelRows);
      for (int row = 0; row < rows; ++row) {
        const uint8_t* source = canonical + (first_row + row) * row_bytes + start;
        uint8_t padded[kMaxBlockBytes];
        if (row_bytes - start < bytes) {
          std::fill(std::copy_n(source, row_bytes - start, padded), padded + bytes, 0);
          source = padded;
        }
        for_each_field(format, row, [=](int from, int to, int width) {
          std::memcpy(block + to, source + from, width);
        });
      }
      if (format.to_packed) format.to_packed(block);
    }
  });
}

void unpack(const Machine& machine, const Stack& stack, const uint8_t* packed, uint8_t* canonical) {
  const FormatKernels& format = machine.kernels.format(stack.format.id);
  const int64_t row_bytes = stack.format.row_bytes(stack.columns);
  const int bytes = block_bytes(stack.format);
  for_each_panel(machine, stack, 1, [&](int64_t panel, int64_t first_row, int rows) {
    uint8_t block[kMaxBlockBytes * kPanelRows], fields[kMaxBlockBytes];
    for (int64_t start = 0; start < row_bytes; start += bytes) {
      std::memcpy(block, packed + panel + start * kPanelRows, bytes * kPanelRows);
      if (format.to_canonical) format.to_canonical(block);
      for (int row = 0; row < rows; ++row) {
        for_each_field(format, row, [&](int to, int from, int width) {
          std::memcpy(fields + to, block + from, width);
        });
        std::memcpy(canonical + (first_row + row) * row_bytes + start, fields,
                    std::min<int64_t>(bytes, row_bytes - start));
      }
    }
  });
}

// Uses the expansion that float products use, so the two cannot disagree about a weight.
namespace {

struct alignas(64) FloatChunk {
  float expanded[kMaxExpandedBytes / sizeof(float)];
  float values[kMaxChunk];  // of one row
};

// Writes rows [first, end) of a tile to `out`. `scales`, if any, are those of the tile's rows.
void dequantize_tile(const KernelTable& kernels, const Product& product, const Format& format,
                     int64_t columns, const uint8_t* tile, const float* scales, int first, int end,
                     Rows out) {
  const int tile_rows = product.tile_panels * kPanelRows;
  const int64_t bytes = panel_bytes(format, columns);
  auto& [expanded, values] = thread_buffer<FloatChunk>();
  for (int64_t start = 0; start < columns; start += product.chunk) {
    const int count = std::min<int64_t>(product.chunk, columns - start);
    const uint8_t* panels[kMaxTilePanels];
    for (int p = 0; p < product.tile_panels; ++p) {
      panels[p] =
          tile + std::min<int>(p, panel_count(end) - 1) * bytes + panel_bytes(format, start);
    }
    Lookahead none{};
    product.expand(panels, ceil_div(count, product.block), expanded, none);
    for (int row = first; row < end; ++row) {
      const float scale = scales ? scales[row] : 1.0f;
      for (int k = 0; k < count; ++k) values[k] = expanded[k * tile_rows + row] * scale;
      kernels.finish({.sums = values,
                      .rows = 1,
                      .columns = count,
                      .y = out.from(row - first, start).data,
                      .dtype = out.dtype});
    }
  }
}

}  // namespace

void dequantize(const Machine& machine, const Stack& stack, const uint8_t* packed,
                const float* scales, void* out, DType dtype) {
  const Product& product = machine.kernels.format(stack.format.id).floats;
  const auto task = [&](int64_t tile, int64_t first_row, int rows) {
    dequantize_tile(machine.kernels, product, stack.format, stack.columns, packed + tile,
                    scales ? scales + first_row : nullptr, 0, rows,
                    Rows{out, stack.columns, dtype}.from(first_row, 0));
  };
  for_each_panel(machine, stack, product.tile_panels, task);
}

void look_up_rows(const Machine& machine, const Weight& weight, std::span<const int64_t> ids,
                  Rows out) {
  const Product& product = machine.kernels.format(weight.format->id).floats;
  const double work = 4.0 * kPanelRows * weight.columns * ids.size();
  for_each_task(machine.threads, ids.size(), work, [&](int64_t i) {
    const int64_t panel = ids[i] / kPanelRows, row = ids[i] % kPanelRows;
    dequantize_tile(machine.kernels, product, *weight.format, weight.columns,
                    weight.packed + panel * panel_bytes(*weight.format, weight.columns),
                    weight.scales ? weight.scales + panel * kPanelRows : nullptr, row, row + 1,
                    out.from(i, 0));
  });
}

}  // namespace tq::cpu
