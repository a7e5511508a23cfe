// This instruction set's attention kernels.
#include "cpu/attention/kernels/decode.h"
#include "cpu/attention/kernels/prefill.h"
#include "cpu/attention/kernels/rows.h"

namespace tq::TQ_ISA::attention {
namespace {

bool has_finite_sums(const Job& job, int row) {
  I32 bad{};
  for (int i = 0; i < job.values.dim; i += kLanes) {
    bad |= ~(magnitude(load<F32>(sums_of(job, row) + i)) < kInfinity);
  }
  return !any(bad);
}

// Rows that share a tile give a weight of zero to the values hidden from them, which turns a NaN or
// an infinity there into NaN. Such a row is done again alone, and then reads no hidden value.
template <class Kernel>
void attend(const Job& job) {
  Kernel(job).run();
  for (int row = 0; row < job.rows; ++row) {
    if (has_finite_sums(job, row)) continue;
    Job alone = job;
    alone.queries += row;
    alone.rows = 1;
    alone.partials += row * job.partial_bytes;
    Decode(alone).run();
  }
}

int64_t workspace_bytes(int rows, int key_dim, int value_dim) {
  return max(Decode::workspace_bytes(key_dim), Prefill::workspace_bytes(rows, key_dim, value_dim));
}

void read_row(KvFormatId format, const uint8_t* row, int dim, float* out) {
  kernels_of(format).read_row(row, dim, out);
}

}  // namespace

extern constinit const cpu::attention::KernelTable kKernelTable{
    .decode_rows = kDecodeRows,
    .panel_rows = kPanel,
    .workspace_bytes = workspace_bytes,
    .decode = attend<Decode>,
    .prefill = attend<Prefill>,
    .merge = merge,
    .read_row = read_row,
    .write_floats = write_floats,
    .encode = encode,
    .hadamard = hadamard,
};

}  // namespace tq::TQ_ISA::attention
