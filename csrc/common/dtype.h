// The floating-point types of activations, as the torch-free kernels name them.
#pragma once

namespace tq {

enum class DType { f32, bf16, f16 };

constexpr int size_of(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

}  // namespace tq
