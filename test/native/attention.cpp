// Attention and the KV rows, against plain float64 code that decodes the formats by itself.
#include "cpu/attention/attention.h"

#include <bit>
#include <cstring>
#include <numeric>

#include "cpu/attention/kv_rows.h"
#include "fixtures.h"
#include "suites.h"

namespace tq::cpu::test {
namespace {

using namespace attention;

double half_at(const uint8_t* bytes) {
  const int exponent = bytes[1] >> 2 & 31, fraction = (bytes[1] & 3) << 8 | bytes[0];
  const double size = std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return exponent == 31 ? NAN : bytes[1] >> 7 ? -size : size;
}

double decoded(const KvFormat& format, const uint8_t* row, int index) {
  using enum KvFormatId;
  constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};
  if (format.id == f16) return half_at(row + 2 * index);
  if (!format.is_quantized) {
    const int size = size_of(format.dtype);
    uint32_t bits = 0;
    std::memcpy(&bits, row + size * index, size);
    return std::bit_cast<float>(bits << (32 - 8 * size));
  }
  const uint8_t* block = row + index / kKvBlock * format.block_bytes;
  const uint8_t* nibbles = block + format.block_bytes - 16;
  const int i = index % kKvBlock;
  const double scale = half_at(block);
  if (format.id == q8_0) return scale * int8_t(block[2 + i]);
  int code = nibbles[i % 16] >> i / 16 * 4 & 15;
  if (format.id == iq4_nl) return scale * kLevels[code];
  if (format.id == q5_0 || format.id == q5_1) code |= (nibbles[i / 8 - 4] >> i % 8 & 1) << 4;
  if (format.id == q4_1 || format.id == q5_1) return scale * code + half_at(block + 2);
  return scale * (code - (format.id == q4_0 ? 8 : 16));
}

// Random rows, as write_rows stores them.
struct StoredRows {
  const KvFormat& format;
  int dim;
  int64_t count, row_bytes;
  Floats source;
  Bytes bytes;
  Doubles values;

  StoredRows(const KvFormat& format, int64_t count, int dim, DType from = DType::f32)
      : format(format),
        dim(dim),
        count(count),
        row_bytes(dim * format.block_bytes / kKvBlock),
        source(Floats::random(from, count * dim)),
        bytes(count * row_bytes) {
    write();
  }

  void write() {
    const int64_t stride = dim * size_of(source.dtype);
    write_rows(active_kernels(), machine_with(3).threads,
               {source.data(), &float_format(source.dtype), dim, {{count, stride}}}, rows());
    values.resize(count * dim);
    for (int64_t i = 0; i < count * dim; ++i) {
      values[i] = decoded(format, bytes.data() + i / dim * row_bytes, i % dim);
    }
  }

  StridedRows rows() { return {bytes.data(), &format, dim, {{count, row_bytes}}}; }
};

void check_rows(const KvFormat& format, int dim, DType dtype) {
  begin_case("rows " + std::string(format.name), {dim, int64_t(dtype)});
  StoredRows stored(format, 5, dim, dtype);
  require(relative_error(stored.values, stored.source.values()) < (format.is_quantized ? .15 : .01),
          "the stored rows are far from their source");
  for (int block = 1; dim % block == 0; block *= 4) {
    Doubles expected(stored.values.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      for (unsigned j = 0; j < unsigned(block); ++j) {
        const double value = stored.values[i - i % block + j] / std::sqrt(block);
        expected[i] += std::popcount(i % block & j) % 2 ? -value : value;
      }
    }
    check_output(expected, dtype, false, [&](const Machine& machine, void* y) {
      read_rows(active_kernels(), machine.threads, stored.rows(), block, static_cast<uint8_t*>(y),
                dtype);
    });
  }

  std::memset(stored.source.data(), 0xff, size_of(dtype));
  stored.write();
  require(std::isnan(stored.values[0]) && !std::isnan(stored.values[dim]), "a NaN left its row");
}

enum class Mask { none, boolean, additive };

// Two sequences and two KV heads. The second sequence is shorter, and pages are in random order.
struct Case {
  int queries, keys, group = 1, key_dim = 32, value_dim = 32;
  KvFormatId key_format = KvFormatId::f32, value_format = KvFormatId::f32;
  DType dtype = DType::f32;
  int page_size = 7;
  bool causal = false;
  int window = 0;
  float softcap = 0;
  Mask mask = Mask::none;
  bool has_sinks = false;
};

void check_attention(const Case& c) {
  begin_case("attention", {c.queries, c.keys, c.group, c.key_dim, c.value_dim, int(c.key_format),
                           int(c.value_format), int(c.dtype), c.window, int(c.mask)});
  constexpr int kSequences = 2, kKvHeads = 2;
  const int64_t heads = kKvHeads * c.group, rows = kSequences * heads * c.queries;
  const int64_t own_pages = ceil_div(c.keys, c.page_size), size = size_of(c.dtype);
  std::vector<int64_t> pages(kSequences * own_pages);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, generator);
  const int64_t pool_rows = pages.size() * kKvHeads * c.page_size;
  const StoredRows keys(kKvFormats[int(c.key_format)], pool_rows, c.key_dim);
  const StoredRows values(kKvFormats[int(c.value_format)], pool_rows, c.value_dim);
  const Floats query = Floats::random(c.dtype, rows * c.key_dim);
  const Floats additive = Floats::random(c.dtype, c.queries * c.keys);
  const Doubles queries = query.values(), biases = additive.values();
  Bytes shown(biases.size());
  for (uint8_t& entry : shown) entry = generator() % 3 > 0;
  std::vector<float> sinks(heads);
  for (float& sink : sinks) sink = generator() % 4;
  const float scale = 2 / std::sqrt(c.key_dim);

  const uint8_t* masks[] = {nullptr, shown.data(), additive.data()};
  std::vector<Sequence> sequences;
  for (int64_t n = 0; n < kSequences; ++n) {
    const int64_t length = c.keys - n * c.keys / 3, first_row = n * heads * c.queries;
    sequences.push_back({c.queries, length, length - c.queries, pages.data() + n * own_pages,
                         query.data() + first_row * c.key_dim * size, masks[int(c.mask)],
                         first_row});
  }

  Doubles expected(rows * c.value_dim), totals(rows);
  for (int64_t r = 0; r < rows; ++r) {
    const Sequence& sequence = sequences[r / c.queries / heads];
    const int64_t head = r / c.queries % heads, position = sequence.first_position + r % c.queries;
    double* sums = &expected[r * c.value_dim];
    totals[r] = c.has_sinks ? std::exp(double(sinks[head])) : 0;
    for (int64_t k = 0; k < sequence.keys; ++k) {
      const int64_t entry = r % c.queries * c.keys + k;
      if (c.causal && (k > position || (c.window && k <= position - c.window))) continue;
      if (c.mask == Mask::boolean && !shown[entry]) continue;
      const int64_t page = sequence.pages[k / c.page_size];
      const int64_t row = (page * kKvHeads + head / c.group) * c.page_size + k % c.page_size;
      const double *q = &queries[r * c.key_dim], *value = &values.values[row * c.value_dim];
      double logit =
          scale * std::inner_product(q, q + c.key_dim, &keys.values[row * c.key_dim], .0);
      if (c.softcap) logit = c.softcap * std::tanh(logit / c.softcap);
      const double weight = std::exp(logit + (c.mask == Mask::additive ? biases[entry] : 0));
      totals[r] += weight;
      for (int i = 0; i < c.value_dim; ++i) sums[i] += weight * value[i];
    }
    for (int i = 0; i < c.value_dim && totals[r] > 0; ++i) sums[i] /= totals[r];
  }

  const auto cache_of = [&](const StoredRows& pool) {
    return Cache{pool.bytes.data(), &pool.format, pool.dim, kKvHeads * c.page_size * pool.row_bytes,
                 pool.row_bytes,    c.page_size};
  };
  const int64_t mask_stride = c.mask == Mask::boolean ? 1 : size;
  std::vector<float> logsumexp(rows, NAN);
  check_output(expected, c.dtype, false, [&](const Machine& machine, void* y) {
    attend(active_kernels(), machine.threads,
           {.sequences = sequences,
            .query_heads = heads,
            .kv_heads = kKvHeads,
            .dtype = c.dtype,
            .query_strides = {c.queries * c.key_dim * size, c.key_dim * size},
            .mask_strides = {0, c.keys * mask_stride},
            .output_strides = {c.queries, 1},
            .keys = cache_of(keys),
            .values = cache_of(values),
            .key_head_stride = c.page_size * keys.row_bytes,
            .value_head_stride = c.page_size * values.row_bytes,
            .logits = {scale, c.softcap, c.mask == Mask::boolean, c.dtype, mask_stride},
            .causal = c.causal,
            .window = c.window,
            .sinks = c.has_sinks ? sinks.data() : nullptr,
            .output = static_cast<uint8_t*>(y),
            .logsumexp = logsumexp.data()});
  });
  for (int64_t r = 0; r < rows; ++r) {
    require(std::abs(std::exp(double(logsumexp[r])) - totals[r]) <= 1e-4 * totals[r],
            "the logsumexp is wrong");
  }
}

}  // namespace

void run_kv_rows() {
  for (const KvFormat& format : kKvFormats) {
    for (const DType dtype : kDTypes) check_rows(format, format.is_quantized ? 96 : 44, dtype);
    check_rows(format, kMaxHeadDim, DType::f32);
    if (!format.is_quantized) check_rows(format, 1, DType::f32);
  }
}

void run_attention() {
  using enum KvFormatId;
  // Decode has a loop for each format and each count of rows up to four; 17 rows are prefill.
  for (const KvFormat& format : kKvFormats) {
    for (const int queries : {1, 2, 3, 4, 17}) {
      const int dim = format.is_quantized ? 64 : 37;
      check_attention({queries, 35, 1, dim, dim, format.id, format.id, kDTypes[queries % 3]});
    }
  }
  for (const int queries : {1, 5, 21}) {
    Case c{queries, 101, 3, 9, 3, bf16, f16};
    c.causal = true;
    check_attention(c);
    c.window = 40, c.softcap = 2, c.has_sinks = true;
    check_attention(c);
    c.mask = Mask::boolean, c.window = 3, c.has_sinks = false;  // some rows see nothing
    check_attention(c);
    for (const DType dtype : kDTypes) {
      check_attention({.queries = queries, .keys = 33, .dtype = dtype, .mask = Mask::additive});
    }
  }
  // Prefill's tiles of every height.
  for (int size = 1; size <= 12; ++size) check_attention({17, size, 1, size, size});
  check_attention({1, 300, 2, 32, 32, q8_0, q4_0});  // keys that are split between jobs
  check_attention({.queries = 17, .keys = 1030, .key_dim = 2, .value_dim = 2, .causal = true});
  check_attention({1100, 3, 1, 2, 2});                          // several panels to a job
  check_attention({.queries = 40, .keys = 9, .causal = true});  // queries before the first key
  for (const int queries : {1, 17}) {
    check_attention({queries, 0});
    check_attention({queries, 7, 1, kMaxHeadDim, kMaxHeadDim, q5_1, f32});
  }
}

}  // namespace tq::cpu::test
