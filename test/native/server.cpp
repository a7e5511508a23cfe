// Runs the drivers for remote.py, which speaks to it over standard input and output.
// Usage: server ISA. A request is an op's name and then its values, in the order read here.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cpu/attention/attention.h"
#include "cpu/attention/kv_rows.h"
#include "cpu/linear/linear.h"
#include "cpu/moe/moe.h"
#include "cpu/quantize/quantizer.h"
#include "fixtures.h"

namespace tq::cpu::test {
namespace {

using namespace attention;

class Request {
 public:
  // Sends the outputs, in the order that they were asked for.
  ~Request() {
    for (const auto output : outputs_) std::fwrite(output.data(), 1, output.size(), stdout);
    std::fflush(stdout);
    for (const auto mapping : mappings_) munmap(mapping.data(), mapping.size());
  }

  int64_t integer() { return scalar<int64_t>(); }
  float real() { return scalar<double>(); }
  DType dtype() { return DType(integer()); }

  std::string text() {
    std::string value(integer(), 0);
    read(value.data(), value.size());
    return value;
  }

  template <class Row, size_t kCount>
  const Row& named(const Row (&table)[kCount]) {
    const Row* row = std::ranges::find(table, text(), &Row::name);
    require(row != std::end(table), "unknown format");
    return *row;
  }

  // A size, or -1 for null, and then the runs of bytes that are not all zeros.
  template <class T = uint8_t>
  T* input() {
    const int64_t size = integer();
    if (size < 0) return nullptr;
    uint8_t* data = before_guard_page(size);
    for (int64_t runs = integer(); runs > 0; --runs) {
      uint8_t* start = data + integer();
      read(start, integer());
    }
    return reinterpret_cast<T*>(data);
  }

  // It starts as NaN.
  template <class T = uint8_t>
  T* output() {
    const int64_t size = integer();
    outputs_.emplace_back(before_guard_page(size), size);
    return static_cast<T*>(std::memset(outputs_.back().data(), 0xff, size));
  }

  Stack stack() { return {named(kFormats), integer(), integer(), integer()}; }
  Weight weight() { return {&named(kFormats), input(), input<float>(), integer(), integer()}; }
  Experts experts() { return {weight(), integer() != 0}; }
  ExpertChoices choices() { return {input<int32_t>(), integer(), integer()}; }

 private:
  static void read(void* to, size_t size) {
    if (std::fread(to, 1, size, stdin) != size) std::exit(0);
  }

  template <class T>
  static T scalar() {
    T value;
    read(&value, sizeof value);
    return value;
  }

  uint8_t* before_guard_page(int64_t size) {
    const int64_t page = getpagesize(), usable = ceil_div(size, page) * page;
    void* memory = mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(memory != MAP_FAILED, "out of memory");
    require(usable == 0 || mprotect(memory, usable, PROT_READ | PROT_WRITE) == 0, "out of memory");
    return mappings_.emplace_back(static_cast<uint8_t*>(memory), usable + page).data() + usable -
           size;
  }

  std::vector<std::span<uint8_t>> mappings_, outputs_;
};

void run_quantize(Request& in) {
  const Format& format = in.named(kFormats);
  const int64_t sizes[] = {in.integer(), in.integer()}, strides[] = {sizes[1], 1};
  const Quantizer quantizer{format,
                            active_isa().kernels.encode_blocks,
                            {in.input(), in.dtype(), 2, sizes, strides},
                            in.output(),
                            in.output<float>()};
  require(!quantizer.run(0, quantizer.tasks()), "a good weight was refused");
}

StridedRows stored_rows(const KvFormat& format, uint8_t* data, int64_t count, int dim) {
  return {data, &format, dim, {{count, dim * format.block_bytes / kKvBlock}}};
}

void run_kv_write(Request& in, const Machine& machine) {
  const int64_t count = in.integer(), dim = in.integer();
  const KvFormat &from = float_format(in.dtype()), &to = in.named(kKvFormats);
  const StridedRows source = stored_rows(from, in.input(), count, dim);
  write_rows(active_kernels(), machine.threads, source, stored_rows(to, in.output(), count, dim));
}

// Every tensor is contiguous, and the mask has its full shape.
void run_attention(Request& in, const Machine& machine) {
  const int64_t batch = in.integer(), heads = in.integer(), kv_heads = in.integer();
  const int64_t queries = in.integer(), length = in.integer(), first_position = in.integer();
  const DType dtype = in.dtype();
  const uint8_t *query = in.input(), *mask = in.input();
  const auto cache = [&] {
    Cache c{in.input(), &in.named(kKvFormats), int(in.integer()), 0, in.integer(), length};
    c.page_stride = kv_heads * length * c.row_stride;
    return c;
  };
  const Cache keys = cache(), values = cache();
  const Logits logits{in.real(), in.real(), in.integer() != 0, in.dtype(), in.integer()};
  const int64_t query_row = keys.dim * size_of(dtype), mask_row = length * logits.mask_stride;

  std::vector<int64_t> pages(batch);
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<Sequence> sequences;
  for (const int64_t& b : pages) {
    const int64_t row = b * heads * queries;
    sequences.push_back({queries, length, first_position, &b, query + row * query_row,
                         mask ? mask + row * mask_row : nullptr, row});
  }
  attend(active_kernels(), machine.threads,
         {sequences,
          heads,
          kv_heads,
          dtype,
          {queries * query_row, query_row},
          {queries * mask_row, mask_row},
          {queries, 1},
          keys,
          values,
          length * keys.row_stride,
          length * values.row_stride,
          logits,
          in.integer() != 0,
          in.integer(),
          in.input<float>(),
          in.output(),
          in.output<float>(),
          in.input<float>()});
}

// Braces evaluate from left to right, which a call's parentheses do not.
void run(Request& in) {
  const std::string op = current_case = in.text();
  const Machine machine = machine_with(in.integer());
  if (op == "pack" || op == "unpack") {
    const Stack stack = in.stack();
    const uint8_t* from = in.input();
    (op == "pack" ? pack : unpack)(machine, stack, from, in.output());
  } else if (op == "dequantize") {
    std::apply(dequantize, std::tuple{machine, in.stack(), in.input(), in.input<float>(),
                                      in.output(), in.dtype()});
  } else if (op == "linear") {
    linear(machine, {{in.weight(), in.input(), in.dtype()},
                     in.input(),
                     in.output(),
                     in.dtype(),
                     in.integer(),
                     in.integer() != 0});
  } else if (op == "moe_matmul") {
    moe_matmul(machine, {in.choices(), in.experts(), in.input(), in.integer() != 0, in.output(),
                         in.dtype()});
  } else if (op == "moe_ffn") {
    moe_ffn(machine, {in.choices(),
                      in.input<float>(),
                      in.experts(),
                      in.experts(),
                      in.experts(),
                      in.input(),
                      in.input(),
                      {Gating::Kind(in.integer()), in.real(), in.real()},
                      in.input(),
                      in.output(),
                      in.dtype()});
  } else if (op == "quantize") {
    run_quantize(in);
  } else if (op == "kv_write") {
    run_kv_write(in, machine);
  } else {
    require(op == "attention", "unknown op");
    run_attention(in, machine);
  }
}

}  // namespace
}  // namespace tq::cpu::test

int main(int count, char** arguments) {
  using namespace tq::cpu::test;
  require(count == 2 && tq::cpu::select_isa(arguments[1]), "this CPU lacks that instruction set");
  for (;;) {
    Request request;
    run(request);
  }
}
