// torch.ops.torchqkern.* for CUDA tensors: checks, allocation, and torch's device and stream.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "common/checks.h"
#include "cuda/fpx/ops.h"
#include "cuda/hooks.h"

namespace tq::cuda {
namespace {

constexpr size_t kMatrixDims = 3;  // (row tiles, column tiles, bytes in a tile)

// Looked up at run time, so that this library also builds against a CPU wheel of torch.
void* current_stream(int device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    TQ_CHECK(symbol,
             "the CUDA kernels need a CUDA build of torch, and libtorch_cuda.so is missing");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(get(device_index, &stream));
  return stream;
}

// Makes a tensor's device current for a scope.
struct OnDeviceOf {
  explicit OnDeviceOf(const Tensor& t)
      : guard(t.get_device_index()),
        queue{use_device(t.get_device_index()), current_stream(t.get_device_index())} {}

  torch::stable::accelerator::DeviceGuard guard;
  Queue queue;
};

template <class T = uint8_t>
const T* read(const Tensor& t) {
  return static_cast<const T*>(t.const_data_ptr());
}

uint8_t* write(const Tensor& t) { return static_cast<uint8_t*>(t.mutable_data_ptr()); }

fpx::WeightShape weight_shape(const std::string& name, int64_t matrices, int64_t out_features,
                              int64_t in_features) {
  const Format& format = parse_format(name);
  TQ_CHECK(format.is_fpx(), "format must be an FPx one on CUDA, such as fp6_e3m2; ", name,
           " runs on the CPU only");
  check_features(format, out_features, in_features);
  return {format, matrices, int(out_features), int(in_features)};
}

std::array<int64_t, kMatrixDims> packed_matrix(const fpx::WeightShape& shape) {
  return {shape.row_tiles(), shape.column_tiles(), fpx::tile_bytes(shape.bits())};
}

fpx::WeightShape check_weight(const Tensor& packed, const std::string& format, int64_t out_features,
                              int64_t in_features) {
  TQ_CHECK(packed.is_cuda(), "packed is on ", device_text(packed),
           " and another argument on a GPU; move the weight, or its module, with .to()");
  const fpx::WeightShape shape =
      weight_shape(format, leading_count(packed.sizes(), kMatrixDims), out_features, in_features);
  check_packed(packed, shape.format, packed_matrix(shape));
  TQ_CHECK(reinterpret_cast<uintptr_t>(read(packed)) % fpx::kAlignment == 0,
           "packed must start at a multiple of ", fpx::kAlignment, " bytes; clone it");
  return shape;
}

Tensor pack(Tensor data, const Text& format, int64_t in_features) {
  check_canonical(data, parse_format(format), in_features);
  const fpx::WeightShape shape =
      weight_shape(format, leading_count(data.sizes(), 2), data.size(data.dim() - 2), in_features);
  const OnDeviceOf on(data);
  data = as_contiguous(data);
  const Tensor packed = new_empty(data, with_tail(data.sizes(), 2, packed_matrix(shape)));
  fpx::pack(on.queue, shape, read(data), write(packed));
  return packed;
}

Tensor unpack(Tensor packed, const Text& format, int64_t out_features, int64_t in_features) {
  const fpx::WeightShape shape = check_weight(packed, format, out_features, in_features);
  const OnDeviceOf on(packed);
  const Tensor data = new_empty(
      packed,
      with_tail(packed.sizes(), kMatrixDims, {out_features, shape.format.row_bytes(in_features)}));
  fpx::unpack(on.queue, shape, read(packed), write(data));
  return data;
}

Tensor dequantize(Tensor packed, Tensor scales, const Text& format, int64_t out_features,
                  int64_t in_features, ScalarType type) {
  const fpx::WeightShape shape = check_weight(packed, format, out_features, in_features);
  check_scales(scales, packed, kMatrixDims, shape.format, out_features);
  const DType dtype = parse_dtype(type, "dtype");
  const OnDeviceOf on(packed);
  scales = as_contiguous(scales);
  const Tensor weight =
      new_empty(packed, with_tail(packed.sizes(), kMatrixDims, {out_features, in_features}), type);
  fpx::dequantize(on.queue, shape, read(packed), read<float>(scales), dtype, write(weight));
  return weight;
}

Tensor linear(Tensor x, Tensor packed, Tensor scales, std::optional<Tensor> bias,
              const Text& format, int64_t out_features, int64_t in_features,
              const std::optional<Text>& activations) {
  check_same_device(x, "x", packed);
  const fpx::WeightShape shape = check_weight(packed, format, out_features, in_features);
  const DType dtype = check_linear(x, packed, kMatrixDims, bias, out_features, in_features);
  check_scales(scales, packed, kMatrixDims, shape.format, out_features);
  TQ_CHECK(!wants_int8(activations, false),
           "activations must be 'float' or None on CUDA, got 'int8'");
  const int64_t tokens = leading_count(x.sizes(), 1);
  TQ_CHECK(tokens <= fpx::kMaxTokens, "x may have up to ", fpx::kMaxTokens, " rows, got ", tokens);

  const OnDeviceOf on(packed);
  x = as_contiguous(x);
  scales = as_contiguous(scales);
  if (bias) bias = as_contiguous(*bias);
  const Tensor y = new_empty(x, with_tail(x.sizes(), 1, {out_features}));
  const fpx::Linear op{shape,   read(packed), read<float>(scales), bias ? read(*bias) : nullptr,
                       read(x), write(y),     int(tokens),         dtype};
  const fpx::Plan plan = fpx::plan_linear(on.queue.device, op, forced_plan());
  std::optional<Tensor> scratch;
  if (const int64_t bytes = fpx::scratch_bytes(on.queue.device, op, plan)) {
    scratch = new_empty(packed, {bytes});
  }
  fpx::linear(on.queue, op, plan, scratch ? write(*scratch) : nullptr);
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CUDA, m) {
  m.impl("pack", TORCH_BOX(&pack));
  m.impl("unpack", TORCH_BOX(&unpack));
  m.impl("dequantize", TORCH_BOX(&dequantize));
  m.impl("linear", TORCH_BOX(&linear));
}

}  // namespace tq::cuda
