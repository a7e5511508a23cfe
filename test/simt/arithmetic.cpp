// 16-bit floats, and the matrix instructions. In a fragment, lane 4g + t holds
//   A (16x16): registers 0 to 3 at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), as pairs
//   B (16x8):  registers 0 and 1 at (2t, g) and (2t + 8, g), as pairs down the column
//   D (16x8):  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
#include <array>

#include "cuda/ptx.cuh"

using tq::DType;
using tq::cuda::Level;

namespace simt {
namespace {

float widen(DType type, uint16_t bits) {
  if (type == DType::bf16) return __uint_as_float(uint32_t{bits} << 16);
  static const auto table = [] {
    std::array<float, 1 << 16> values;
    for (int i = 0; i < 1 << 16; ++i) {
      const int exponent = i >> 10 & 31, mantissa = i & 1023;
      const float finite = std::ldexp(exponent ? 1024 + mantissa : mantissa, max(exponent, 1) - 25);
      values[i] = (i >> 15 ? -1 : 1) * (exponent < 31 ? finite : mantissa ? NAN : INFINITY);
    }
    return values;
  }();
  return table[bits];
}

using Board = const uint64_t (*)[3];

// Shows three words to the warp. Gives those of all lanes, which are there after a barrier.
Board show(uint64_t first, uint64_t second, uint64_t third) {
  Thread& thread = self();
  auto& board = thread.warp->boards[thread.collectives++ % 2];
  std::ranges::copy(std::array{first, second, third}, board[thread.lane()]);
  return board;
}

Board exchange(uint64_t first, uint64_t second = 0) {
  const Board board = show(first, second, 0);
  tq::cuda::ptx::sync_warp();
  return board;
}

uint64_t join(uint32_t low, uint32_t high) { return low | uint64_t{high} << 32; }

// Rows g and g + 8 of A, from a board that starts with each lane's four registers.
using Rows = std::array<std::array<float, 16>, 2>;
Rows my_rows(DType type, Board board) {
  Rows rows;
  for (int row = 0; row < 2; ++row) {
    for (int k = 0; k < 16; ++k) {
      const uint64_t pairs = board[self().lane() / 4 * 4 + k % 8 / 2][k / 8];
      rows[row][k] = widen(type, pairs >> (32 * row + 16 * (k % 2)));
    }
  }
  return rows;
}

// Updates this lane's part of one D, given b(k, column).
template <class B>
void accumulate(DType type, float* d, const Rows& a, B b) {
  for (int i = 0; i < 2; ++i) {
    double upper = d[i], lower = d[2 + i];
    for (int k = 0; k < 16; ++k) {
      const double value = widen(type, b(k, self().lane() % 4 * 2 + i));
      upper += a[0][k] * value;
      lower += a[1][k] * value;
    }
    d[i] = upper;
    d[2 + i] = lower;
  }
}

// All of A B, from a board with each lane's four registers of A and two of B.
void multiply(DType type, Board board, float (&products)[16][8]) {
  float a[16][16], b[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 8; ++i)
      a[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] =
          widen(type, board[lane][i / 4] >> 16 * (i % 4));
    for (int i = 0; i < 4; ++i)
      b[2 * t + i % 2 + i / 2 * 8][g] = widen(type, board[lane][2] >> 16 * i);
  }
  for (int row = 0; row < 16; ++row) {
    float sums[8] = {};
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) sums[column] += a[row][k] * b[k][column];
    }
    std::ranges::copy(sums, products[row]);
  }
}

}  // namespace

uint16_t round_to(DType type, float value) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t bits = __float_as_uint(value), magnitude = bits & 0x7fffffff;
  if (type == DType::bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  // A subnormal is a count of 2^-24, which adding 0.5 rounds to. A carry goes into the exponent.
  const uint32_t field =
      magnitude < 0x38800000
          ? __float_as_uint(std::abs(value) + 0.5f) - __float_as_uint(0.5f)
          : ((magnitude + 0xfff + (magnitude >> 13 & 1)) >> 13) - ((127 - 15) << 10);
  return (bits >> 16 & 0x8000) | std::min(field, 0x7c00u);
}

void mma(DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  if (type == DType::bf16) require_level(Level::sm80);
  Warp& warp = *self().warp;
  auto& products = warp.products[self().collectives % 2];
  const Board board = show(join(a[0], a[1]), join(a[2], a[3]), join(b0, b1));
  if (warp.barrier.arrived == kWarpSize - 1) multiply(type, board, products);
  tq::cuda::ptx::sync_warp();
  const int lane = self().lane();
  for (int i = 0; i < 4; ++i) d[i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

uint32_t subtract_pair(DType type, uint32_t a, uint32_t b) {
  if (type == DType::bf16) require_level(Level::sm80);
  return round_to(type, widen(type, a) - widen(type, b)) |
         uint32_t{round_to(type, widen(type, a >> 16) - widen(type, b >> 16))} << 16;
}

uint32_t shuffle(uint32_t value, int lane) { return exchange(value)[lane % kWarpSize][0]; }

// Reads its operands only when it is waited for, so that one changed too early shows.
void wgmma(DType type, int tiles, float* d, const uint32_t* a, const void* b) {
  require_level(Level::sm90a);
  require(self().wgmma_fenced, "wgmma with no fence since its registers were written");
  require_shared(b, tiles * 1024 - 96, 32);
  self().wgmmas.open.push_back([=] {
    const Rows rows = my_rows(type, exchange(join(a[0], a[1]), join(a[2], a[3])));
    for (int tile = 0; tile < tiles; ++tile) {
      accumulate(type, d + 4 * tile, rows, [&](int k, int column) {
        const uintptr_t address =
            reinterpret_cast<uintptr_t>(b) + (8 * tile + column) * 128 + 2 * k;
        return *reinterpret_cast<const uint16_t*>(address ^ (address >> 3 & 0x70));
      });
    }
  });
}

void wait_for_wgmma(int pending, Site site) {
  if (is_removed(site)) return;
  self().wgmmas.finish_all_but(pending);
  tq::cuda::ptx::sync_warp();
}

}  // namespace simt

namespace tq::cuda::ptx {

using namespace simt;

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint8_t byte = join(low, high) >> 8 * (selector & 7);
    result |= uint32_t(selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  require_level(Level::sm80);
  return round_pair<DType::bf16>(widen(DType::bf16, a) * widen(DType::bf16, b),
                                 widen(DType::bf16, a >> 16) * widen(DType::bf16, b >> 16));
}

float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

// Rounded to 12 bits, which is about as wrong as the manual allows.
float fast_tanh(float x) {
  return std::isnan(x) ? x : __uint_as_float((__float_as_uint(std::tanh(x)) + 0x800) & ~0xfff);
}

float f16_to_float(uint16_t bits) { return widen(DType::f16, bits); }

void load_matrices(uint32_t (&m)[4], const void* row) {
  require_shared(row, 16, 16);
  const Board board = exchange(reinterpret_cast<uintptr_t>(row));
  const int lane = self().lane();
  for (int i = 0; i < 4; ++i)
    m[i] = reinterpret_cast<uint32_t*>(board[8 * i + lane / 4][0])[lane % 4];
}

void load_transposed_matrices(uint32_t (&m)[4], const void* row) {
  require_shared(row, 16, 16);
  const Board board = exchange(reinterpret_cast<uintptr_t>(row));
  const int lane = self().lane();
  const auto at = [&](int row) -> uint32_t {
    return reinterpret_cast<uint16_t*>(board[row][0])[lane / 4];
  };
  for (int i = 0; i < 4; ++i) m[i] = at(8 * i + lane % 4 * 2) | at(8 * i + lane % 4 * 2 + 1) << 16;
}

void fence_wgmma(Site site) {
  if (!is_removed(site)) self().wgmma_fenced = true;
}

void commit_wgmma() {
  self().wgmmas.commit();
  self().wgmma_fenced = false;
}

}  // namespace tq::cuda::ptx
