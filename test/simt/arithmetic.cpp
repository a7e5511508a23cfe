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

int mantissa_bits(DType type) { return type == DType::f16 ? 10 : 7; }
int exponent_bias(DType type) { return type == DType::f16 ? 15 : 127; }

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

// Shows three words to the warp, and gives those of all lanes.
Board exchange(uint64_t first, uint64_t second = 0, uint64_t third = 0) {
  auto& board = self().warp->boards[self().collectives++ % 2];
  std::ranges::copy(std::array{first, second, third}, board[self().lane()]);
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

}  // namespace

uint16_t round_to(DType type, float value) {
  if (std::isnan(value)) return 0x7fff;
  const int bits = mantissa_bits(type), bias = exponent_bias(type);
  const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias);
  // The leading one, or a carry out of the mantissa, adds itself to the exponent field.
  const double field = std::nearbyint(std::ldexp(std::abs(double{value}), bits - exponent)) +
                       ((exponent + bias - 1) << bits);
  return std::signbit(value) << 15 | int(std::min<double>(field, (2 * bias + 1) << bits));
}

void mma(DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  if (type == DType::bf16) require_level(Level::sm80);
  const Board board = exchange(join(a[0], a[1]), join(a[2], a[3]), join(b0, b1));
  accumulate(type, d, my_rows(type, board), [&](int k, int column) {
    return board[4 * column + k % 8 / 2][2] >> (32 * (k / 8) + 16 * (k % 2));
  });
}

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

uint32_t permute(uint32_t word, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint8_t byte = uint64_t{word} >> 8 * (selector & 7);
    result |= uint32_t(selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
  require_level(Level::sm80);
  return round_pair<DType::bf16>(widen(DType::bf16, a) * widen(DType::bf16, b),
                                 widen(DType::bf16, a >> 16) * widen(DType::bf16, b >> 16));
}

float f16_to_float(uint16_t bits) { return widen(DType::f16, bits); }

void load_matrices(uint32_t (&m)[4], const void* row) {
  require_shared(row, 16, 16);
  const Board board = exchange(reinterpret_cast<uintptr_t>(row));
  const int lane = self().lane();
  for (int i = 0; i < 4; ++i)
    m[i] = reinterpret_cast<uint32_t*>(board[8 * i + lane / 4][0])[lane % 4];
}

void fence_wgmma(Site site) {
  if (!is_removed(site)) self().wgmma_fenced = true;
}

void commit_wgmma() {
  self().wgmmas.commit();
  self().wgmma_fenced = false;
}

}  // namespace tq::cuda::ptx
