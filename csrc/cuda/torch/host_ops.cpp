// The binding of _moe_ffn_on_host: moe_ffn with tokens on a GPU and experts on the CPU.
#include "common/host_ffn.h"
#include "cuda/hooks.h"
#include "cuda/host/detour.h"
#include "cuda/host/lifetime.h"
#include "cuda/torch/binding.h"

namespace tq::cuda {
namespace {

BindHostFfn bind_host_ffn = nullptr;

int64_t size_in_bytes(const Tensor& t) { return t.numel() * t.element_size(); }

// A contiguous CPU tensor like `t`, which does not own its memory.
Tensor view_on_host(void* memory, const Tensor& t) {
  Shape strides(t.dim(), 1);
  for (int64_t i = t.dim() - 1; i > 0; --i)
    strides[i - 1] = strides[i] * std::max<int64_t>(t.size(i), 1);
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(memory, t.sizes(), strides, cpu, t.scalar_type());
}

template <class Bind>
struct OnHost;

// The CPU library checks the other arguments, beside the tokens' copies.
template <class Bound, class... Rest>
struct OnHost<Bound (*)(const Tensor&, const Tensor&, const Tensor&, Rest...)> {
  static Tensor call(const Tensor& x, const Tensor& expert_ids, const Tensor& router_weights,
                     Rest... rest) {
    const SameDevice check_device(x, "x's device");
    check_device(expert_ids, "expert_ids");
    check_device(router_weights, "router_weights");

    Workspace space(x);
    const Tensor y = space.result(with_tail(x.sizes(), 0, {}), x.scalar_type());
    const DeviceBytes inputs[] = {{space.dense(x), size_in_bytes(x)},
                                  {space.dense(expert_ids), size_in_bytes(expert_ids)},
                                  {space.dense(router_weights), size_in_bytes(router_weights)}};
    const auto prepare = [&](std::span<void* const> copies) {
      const std::shared_ptr<HostFfn> ffn =
          bind_host_ffn(view_on_host(copies[0], x), view_on_host(copies[1], expert_ids),
                        view_on_host(copies[2], router_weights), rest...);
      return [ffn](void* result) { ffn->run(result); };
    };
    take_detour(space.queue(), inputs, write(y), size_in_bytes(y), prepare);
    return y;
  }
};

}  // namespace

// Python calls the first with the CPU library's tq_cpu_host_ffn as it loads this library, and the
// second as it exits.
TQ_EXPORT void tq_cuda_use_host_ffn(BindHostFfn (*of_cpu_library)()) {
  bind_host_ffn = of_cpu_library();
}

TQ_EXPORT void tq_cuda_stop_releasing() { stop_releasing(); }

TQ_CUDA_KERNELS(m) { m.impl("_moe_ffn_on_host", TORCH_BOX(&OnHost<BindHostFfn>::call)); }

}  // namespace tq::cuda
