// Between GGML's blocks and packed tiles. Both hold the same codes, so one walk serves both ways.
#include "cuda/launch.cuh"
#include "cuda/linear/ggml/repack.h"
#include "cuda/linear/ggml/tile.cuh"

namespace tq::cuda::ggml {
namespace {

struct Repacking {
  WeightShape shape;
  Layout format;
  TileBytes bytes;
  int64_t strip_bytes;
  const uint8_t* source;
  uint8_t* destination;  // zeroed
  bool packs;

  constexpr int blocks() const { return shape.columns / shape.format.block; }

  // Bits that lie within one byte on both sides.
  __device__ void move(int64_t canonical_bit, int64_t packed_bit, int width) const {
    const uint64_t from = packs ? canonical_bit : packed_bit,
                   to = packs ? packed_bit : canonical_bit;
    destination[to / 8] |= (source[from / 8] >> from % 8 & ((1 << width) - 1)) << to % 8;
  }

  __device__ void move_bits(int64_t canonical_bit, int64_t packed_bit, int count,
                            int stride = 1) const {
    for (int i = 0; i < count; ++i) move(canonical_bit + i, packed_bit + i * stride, 1);
  }

  // Weight `i` of the block at bit `canonical` is at `row` and `column` of the tile at bit `body`.
  struct Place {
    int64_t canonical, body;
    int i, row, column;
  };

  __device__ void move_code(const Place& p) const {
    const Field &low = format.code.low, &high = format.code.high;
    move(p.canonical + low.bit(p.i), p.body + code_bit(low.width, p.row, p.column), low.width);
    if (!high.width) return;
    move(p.canonical + high.bit(p.i),
         p.body + 1024 * low.width + code_bit(high.width, p.row, p.column), high.width);
  }

  __device__ void move_octet(const Place& p) const {
    const Octets& o = format.octets;
    const OctetPlace place = octet_place(p.row, p.column);
    const int high = o.index.high.width;
    const int64_t spare = p.body + octet_spare_bit(o, place);
    for (int k = 0; k < o.indices; ++k) {
      const int index = p.i / 8 * o.indices + k;
      move(p.canonical + o.index.low.bit(index),
           p.body + octet_word_bit(k, place.lane) + 8 * place.octet, 8);
      if (high) move_bits(p.canonical + o.index.high.bit(index), spare + k * high, high);
    }
    const int64_t signs = p.canonical + o.signs.bit(p.i / 8);
    if (o.share_a_sign()) return move(signs, spare + high, 1);
    const int64_t first = p.body + octet_word_bit(o.indices, place.lane) + place.octet;
    move_bits(signs, first, o.signs.width, 4);
    if (!packs || o.signs.width == 8) return;
    for (int64_t bit = signs; bit < signs + 7; ++bit)
      destination[first / 8 + 3] ^= (source[bit / 8] >> bit % 8 & 1) << (4 + place.octet);
  }

  // A byte of trits is their number in base 3, until its last turns that into 256ths.
  struct Trit {
    int64_t byte;
    int place, digits;
  };
  __device__ int read(Trit t) const {
    uint8_t byte = source[t.byte];
    for (int i = 0; i < t.place; ++i) byte *= 3;
    return byte * 3 >> 8;
  }
  __device__ void append(Trit t, int value) const {
    const int number = 3 * destination[t.byte] + value, whole = t.digits == 5 ? 243 : 81;
    destination[t.byte] = t.place + 1 < t.digits ? number : ceil_div(256 * number, whole);
  }

  // Both sides have a byte's trits in the order of their columns, and a row's come in that order.
  // A packed byte mixes two rows, so they take turns.
  __device__ void move_trit(const Place& p) const {
    int run = 0, i = p.i;
    int64_t first = p.canonical / 8;
    const auto& runs = format.trits.runs;
    for (; i >= runs[run].bytes * runs[run].digits; ++run)
      i -= runs[run].bytes * runs[run].digits, first += runs[run].bytes;
    const Trit canonical{first + i % runs[run].bytes, i / runs[run].bytes, runs[run].digits};
    const int lane = p.row / 2 * 4 + p.column % 8 / 2, pair = p.column / 8 * 2 + p.row % 2;
    const Trit packed{p.body / 8 + trit_byte(lane, pair / kTritsInByte, p.column % 2),
                      pair % kTritsInByte, kTritsInByte};
    const int64_t spare = p.body + 8 * kSpareTritsAt + 4 * lane + 2 * (p.column % 2);
    if (!packs) {
      append(canonical, pair < kTritPairs ? read(packed) : source[spare / 8] >> spare % 8 & 3);
    } else if (pair < kTritPairs) {
      append(packed, read(canonical));
    } else {
      destination[spare / 8] |= read(canonical) << spare % 8;
    }
  }

  __device__ void move_scales(const Place& p) const {
    const Layout& d = format;
    for (int kind = 0; kind < d.kinds(); ++kind) {
      for (int bit = 0; bit < d.scale.bits(); ++bit) {
        const int place = d.slot(p.row % 2, p.column / d.group, kind) + bit;
        move(p.canonical + d.scale_bit(p.i / d.group, kind, bit),
             p.body + 8 * scale_byte(d, p.row / 2, place / 8) + place % 8, 1);
      }
    }
  }

  __device__ void move_weight(const Place& p) const {
    if (format.trits.exist()) {
      move_trit(p);
    } else if (!format.octets.exist()) {
      move_code(p);
    } else if (p.i % 8 == 0) {
      move_octet(p);
    }
    if (p.i % format.group == 0) move_scales(p);
  }

  __device__ void move_factors(int64_t canonical, int64_t header, int row) const {
    const int nibbles = format.has_factors() ? 4 * format.kinds() : 0;
    for (int i = 0; i < nibbles; ++i)
      move(canonical + format.factor_bit(i), header + 4 * (nibbles * row + i), 4);
  }
};

// A thread for each block of each pair of rows, which shares no byte with another on either side.
__global__ void repack_kernel(const __grid_constant__ Repacking r) {
  const int64_t item = thread_item() / (kTileRows / 2), strip = item / r.blocks();
  if (strip >= r.shape.matrices * r.shape.row_tiles()) return;
  const int block = item % r.blocks(), first_row = strip % r.shape.row_tiles() * kTileRows;
  const int64_t strip_bit = 8 * strip * r.strip_bytes;
  const int top = thread_item() % (kTileRows / 2) * 2, size = r.shape.format.block;
  const int end = min(top + 2, r.shape.rows - first_row);
  const auto canonical = [&](int row) {
    const int64_t stack_row = strip / r.shape.row_tiles() * r.shape.rows + first_row + row;
    return (stack_row * r.blocks() + block) * r.shape.format.block_bits;
  };
  for (int i = 0; i < size; ++i) {
    const int column = block * size + i;
    const int64_t body = strip_bit + 8 * r.bytes.body_at(column / kTileColumns);
    for (int row = top; row < end; ++row)
      r.move_weight({canonical(row), body, i, row, column % kTileColumns});
    // A last row with no partner shares its bytes with copies of its trits, whose scale is 0.
    if (end == top + 1 && r.packs && r.format.trits.exist())
      r.move_trit({canonical(top), body, i, end, column % kTileColumns});
  }
  const int64_t header = r.bytes.header_at(block * kTilesInHeader, r.shape.column_tiles());
  for (int row = top; row < end; ++row) r.move_factors(canonical(row), strip_bit + 8 * header, row);
}

void repack(const Queue& queue, const WeightShape& shape, const uint8_t* source,
            uint8_t* destination, int64_t bytes, bool packs) {
  if (bytes == 0) return;
  check(cudaMemsetAsync(destination, 0, bytes, static_cast<cudaStream_t>(queue.stream)),
        "clearing memory");
  const Repacking r{shape,
                    layout_of(shape.format.id),
                    tile_bytes(shape.format),
                    shape.strip_bytes(),
                    source,
                    destination,
                    packs};
  launch<repack_kernel>(
      queue, grid_for_items(shape.matrices * shape.row_tiles() * r.blocks() * kTileRows / 2), r);
}

}  // namespace

void pack(const Queue& queue, const WeightShape& shape, const uint8_t* data, uint8_t* packed) {
  repack(queue, shape, data, packed, shape.matrices * shape.row_tiles() * shape.strip_bytes(),
         true);
}

void unpack(const Queue& queue, const WeightShape& shape, const uint8_t* packed, uint8_t* data) {
  repack(queue, shape, packed, data,
         shape.matrices * shape.rows * shape.format.row_bytes(shape.columns), false);
}

}  // namespace tq::cuda::ggml
