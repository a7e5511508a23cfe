// The instructions that a warp runs together. In a fragment, lane 4g + t holds
//   A (16x16): registers 0 to 3 at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), as pairs
//   B (16x8):  registers 0 and 1 at (2t, g) and (2t + 8, g), as pairs down the column
//   D (16x8):  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
#include <array>

#include "cuda/ptx.cuh"

using tq::DType;
using tq::cuda::Level;

namespace simt {
namespace {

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

constexpr int kMostColumns = 160;

struct Operands {
  float a[16][16], b[16][kMostColumns];

  // From a board that starts with each lane's four registers.
  void take_a(DType type, Board board) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 8; ++i) {
        a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] =
            widen(type, board[lane][i / 4] >> 16 * (i % 4));
      }
    }
  }
};

// Shows the words. The last lane to arrive calls fill(operands, board) and multiplies for all, and
// each lane then adds its part to d.
template <class Fill>
void multiply(float* d, int tiles, int depth, std::array<uint64_t, 3> words, Fill fill) {
  Warp& warp = *self().warp;
  std::vector<float>& products = warp.products[self().collectives % 2];
  const Board board = show(words[0], words[1], words[2]);
  const int columns = 8 * tiles, lane = self().lane();
  if (warp.barrier.arrived == kWarpSize - 1) {
    static Operands operands;
    fill(operands, board);
    products.resize(16 * columns);
    for (int first = 0; first < 16 * columns; first += 8) {
      const int row = first / columns, column = first % columns;
      float sums[8] = {};
      for (int k = 0; k < depth; ++k) {
        for (int i = 0; i < 8; ++i) sums[i] += operands.a[row][k] * operands.b[k][column + i];
      }
      std::ranges::copy(sums, products.begin() + first);
    }
  }
  tq::cuda::ptx::sync_warp();
  for (int i = 0; i < 4 * tiles; ++i)
    d[i] += products[(lane / 4 + i / 2 % 2 * 8) * columns + i / 4 * 8 + lane % 4 * 2 + i % 2];
}

// Of a swizzled tile, as wgmma sees it.
float tile_value(DType type, const void* first, int row, int column) {
  const Block& block = *self().block;
  const size_t offset = static_cast<const uint8_t*>(first) - block.shared + 128 * row + 2 * column;
  uint16_t bits = kPoison * 0x101;
  if (!block.fenced.empty()) std::memcpy(&bits, &block.fenced[offset ^ (offset >> 3 & 0x70)], 2);
  return widen(type, bits);
}

void finish(const Wgmma& p) {
  if (!p.adds) std::fill_n(p.d, 4 * p.tiles, 0.0f);
  std::array<uint64_t, 3> words{};
  if (const uint32_t* a = p.fragment) words = {join(a[0], a[1]), join(a[2], a[3])};
  multiply(p.d, p.tiles, 16, words, [&](Operands& operands, Board board) {
    if (p.fragment) operands.take_a(p.type, board);
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < 16 && !p.fragment; ++row)
        operands.a[row][k] = tile_value(p.type, p.a, threadIdx.x / kWarpSize % 4 * 16 + row, k);
      for (int n = 0; n < 8 * p.tiles; ++n) {
        operands.b[k][n] =
            p.transposes_b ? tile_value(p.type, p.b, k, n) : tile_value(p.type, p.b, n, k);
      }
    }
  });
}

}  // namespace

uint32_t shuffle(uint32_t value, int lane) { return exchange(value)[lane % kWarpSize][0]; }

void mma(DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  if (type == DType::bf16) require_level(Level::sm80);
  const std::array words{join(a[0], a[1]), join(a[2], a[3]), join(b0, b1)};
  multiply(d, 1, 16, words, [&](Operands& operands, Board board) {
    operands.take_a(type, board);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 4; ++i) {
        operands.b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] =
            widen(type, board[lane][2] >> 16 * i);
      }
    }
  });
}

// Reads its operands only when it is waited for, so that one changed too early shows.
void wgmma(const Wgmma& p) {
  require_level(Level::sm90a);
  require(self().wgmma_fenced, "wgmma with no fence since its registers were written");
  if (p.transposes_b) require_shared(p.b, 16 * 128, 1024);
  if (!p.transposes_b) require_shared(p.b, p.tiles * 1024 - 96, 32);
  if (p.a) require_shared(p.a, 64 * 128 - 96, 32);
  self().wgmmas.open.push_back([=] { finish(p); });
}

void wait_for_wgmma(int pending, Site site) {
  if (is_removed(site)) return;
  self().wgmmas.finish_all_but(pending);
  tq::cuda::ptx::sync_warp();
}

}  // namespace simt

namespace tq::cuda::ptx {

using namespace simt;

void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_level(Level::sm80);
  const auto cut = [](uint32_t bits) { return __uint_as_float(bits & 0xffffe000); };
  const std::array words{join(a[0], a[1]), join(a[2], a[3]), join(b0, b1)};
  multiply(d, 1, 8, words, [&](Operands& operands, Board board) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int g = lane / 4, t = lane % 4;
      for (int i = 0; i < 4; ++i)
        operands.a[g + i % 2 * 8][t + i / 2 * 4] = cut(board[lane][i / 2] >> 32 * (i % 2));
      for (int i = 0; i < 2; ++i) operands.b[t + 4 * i][g] = cut(board[lane][2] >> 32 * i);
    }
  });
}

uint32_t ballot(bool is_so) {
  const Board board = exchange(is_so);
  uint32_t bits = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) bits |= board[lane][0] << lane;
  return bits;
}

uint32_t transpose(uint32_t pair) {
  const Board board = exchange(pair);
  const int g = self().lane() / 4, t = self().lane() % 4;
  const auto at = [&](int row) { return board[4 * row + g / 2][0] >> 16 * (g % 2) & 0xffff; };
  return at(2 * t) | at(2 * t + 1) << 16;
}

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
