#include "cuda/linear/chunks.cuh"
#include "cuda/linear/decode/shared.cuh"
#include "cuda/linear/kernels.h"

namespace tq::cuda::decode {
namespace {

// Sorted groups differ in size and some are empty, so smaller blocks even out their work.
constexpr int kSortedWaves = 4;
constexpr int kReservedSharedBytes = 1024;  // that the system takes for each block

// One block for each multiprocessor if that can be, since each stages x for itself.
void deal_out_units(Product& p, const Device& device) {
  Plan& plan = p.plan;
  const int unit_strips = p.is_gated ? 2 : 1;
  plan.units = 0;
  for (int i = 0; i < (p.is_gated ? 1 : p.part_count); ++i) plan.units += p.parts[i].strips();
  const int waves = p.routes.groups ? kSortedWaves : 1;
  const int at_once = std::max(waves * device.multiprocessors / p.routes.groups_or_one(), 1);
  const int fewest = ceil_div(plan.units, kMostStrips / unit_strips);
  plan.blocks = std::min(round_up(fewest, at_once), plan.units);
  plan.most_strips = ceil_div(plan.units, std::max(plan.blocks, 1)) * unit_strips;
}

void cut_into_panels(Product& p, const Device& device) {
  const int blocks = device.level >= Level::sm90 ? kResident : 1;
  const int room = device.shared_bytes / blocks - kReservedSharedBytes;
  p.plan.panel_steps = 0;
  const int fitting = (room - shared_bytes(p)) / (p.tokens * kStepXBytes);
  p.plan.panels = ceil_div(p.steps(), fitting);
  p.plan.panel_steps = ceil_div(p.steps(), p.plan.panels);
}

}  // namespace

bool can_read(const void* x, int columns, DType dtype, const void* norm_weight) {
  return dtype != DType::f32 && columns > 0 && are_chunks(2 * int64_t{columns}, x, norm_weight);
}

Part part_of(const Weight& weight, const void* bias, int bias_stride, DType dtype) {
  const WeightShape& shape = weight.shape;
  kernels_of(shape.format);  // throws for a format that the kernel would pass over
  return {.packed = weight.packed,
          .scales = weight.scales,
          .bias = bias,
          .strip_bytes = shape.strip_bytes(),
          .matrix_bytes = shape.row_tiles() * shape.strip_bytes(),
          .scale_stride = shape.rows,
          .bias_stride = bias_stride,
          .rows = shape.rows,
          .format = shape.format.id,
          .bytes = tile_bytes(shape.format),
          .decoder = fpx::Decoder::of(shape.format, dtype)};
}

void Product::halve(DType dtype) {
  parts[0].rows /= 2;
  part_count = 2;
  Part& up = parts[1] = parts[0];
  up.packed += up.strips() * up.strip_bytes;
  if (up.scales) up.scales += up.rows;
  if (up.bias) up.bias = row_at(up.bias, 1, up.rows, dtype);
}

void multiply(const Queue& queue, Product product, DType dtype) {
  deal_out_units(product, queue.device);
  cut_into_panels(product, queue.device);
  (dtype == DType::f16 ? launch_kernel<DType::f16> : launch_kernel<DType::bf16>)(queue, product);
}

}  // namespace tq::cuda::decode
