// The CPU bindings of moe_matmul and moe_ffn, and the latter as a call for a CUDA stream to make.
#include <dlfcn.h>

#include "common/host_ffn.h"
#include "cpu/binding.h"
#include "cpu/moe/moe.h"
#include "cpu/moe/routing.h"

namespace tq::cpu {
namespace {

Experts experts_of(const Weight& weight, std::optional<bool> int8) {
  return {weight, takes_int8(*weight.format, int8)};
}

std::vector<int32_t> read_ids(const Tensor& ids, int64_t experts) {
  return read_indices<int32_t>(ids, kNoExpert, experts, [&](int64_t i, int64_t id) {
    fail("expert_ids must be from 0 to ", experts - 1, ", or -1 for no expert; got ", id,
         " at index (", i / ids.size(1), ", ", i % ids.size(1), ")");
  });
}

std::vector<float> read_router_weights(const Tensor& weights, std::optional<DType> dtype) {
  const Tensor dense = as_contiguous(weights);
  std::vector<float> values(dense.numel());
  if (dtype) {
    active_isa().kernels.to_floats(dense.const_data_ptr(), *dtype, values.size(), values.data());
  } else {
    std::copy_n(static_cast<const double*>(dense.const_data_ptr()), values.size(), values.data());
  }
  return values;
}

Tensor run_moe_matmul(const MoeMatmulCall& call) {
  const BoundWeight weight(call.weight);
  const std::vector<int32_t> ids = read_ids(call.expert_ids, call.weight.matrices());
  const Tensor x = as_contiguous(call.x);
  const Tensor y = allocate(call.result_shape, x.scalar_type());
  moe_matmul(torch_machine(), {.choices = {ids.data(), x.size(0), call.expert_ids.size(1)},
                               .experts = experts_of(weight, call.int8),
                               .x = x.const_data_ptr(),
                               .x_per_choice = x.dim() == 3,
                               .y = y.mutable_data_ptr(),
                               .dtype = call.dtype});
  return y;
}

// All of a call but its result. The tokens are read only when it runs.
class BoundFfn {
 public:
  explicit BoundFfn(const MoeFfnCall& call)
      : x_(as_contiguous(call.x)),
        expert_ids_(call.expert_ids),
        router_weights_(call.router_weights),
        router_dtype_(call.router_dtype),
        experts_(call.gate.matrices()),
        gate_(call.gate),
        up_(call.up ? BoundWeight(*call.up) : gate_),
        down_(call.down),
        gate_up_bias_(call.gate_up_bias),
        down_bias_(call.down_bias),
        problem_{.gate = experts_of(gate_, call.int8),
                 .up = experts_of(up_, call.int8),
                 .down = experts_of(down_, call.int8),
                 .gate_up_bias = gate_up_bias_.data(),
                 .down_bias = down_bias_.data(),
                 .gating = call.gating,
                 .x = x_.const_data_ptr(),
                 .dtype = call.dtype} {}

  void run(const Machine& machine, void* y) const {
    const std::vector<int32_t> ids = read_ids(expert_ids_, experts_);
    const std::vector<float> router_weights = read_router_weights(router_weights_, router_dtype_);
    MoeFfn problem = problem_;
    problem.choices = {ids.data(), x_.size(0), expert_ids_.size(1)};
    problem.router_weights = router_weights.data();
    problem.y = y;
    moe_ffn(machine, problem);
  }

 private:
  const Tensor x_, expert_ids_, router_weights_;
  const std::optional<DType> router_dtype_;
  const int64_t experts_;
  const BoundWeight gate_, up_, down_;
  const DenseOptional gate_up_bias_, down_bias_;
  const MoeFfn problem_;
};

Tensor run_moe_ffn(const MoeFfnCall& call) {
  const Tensor y = allocate({call.x.size(0), call.x.size(1)}, call.x.scalar_type());
  BoundFfn(call).run(torch_machine(), y.mutable_data_ptr());
  return y;
}

// That of torch's own OpenMP, or null if its threads are of another kind.
auto omp_set_num_threads_of_torch() {
  Dl_info torch;
  void* library = dladdr(reinterpret_cast<void*>(&torch_parallel_for), &torch)
                      ? dlopen(torch.dli_fname, RTLD_LAZY | RTLD_NOLOAD)
                      : nullptr;
  return reinterpret_cast<void (*)(int)>(library ? dlsym(library, "omp_set_num_threads") : nullptr);
}

// Holds the memory that `t` has now. `t` itself would give it up at an assignment to its `.data`.
Tensor owner_of_memory(const Tensor& t) {
  const int64_t size = 0, stride = 1;
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(t.get(), 1, &size, &stride, 0, &view));
  return Tensor(view);
}

class FfnForAnotherThread : public HostFfn {
 public:
  explicit FfnForAnotherThread(const MoeFfnCall& call) : ffn_(call) {
    for (const PackedWeight& weight : {call.gate, call.up.value_or(call.gate), call.down}) {
      owners_.push_back(owner_of_memory(weight.packed));
      owners_.push_back(owner_of_memory(*weight.scales));
    }
    for (const OptionalTensor* bias : {&call.gate_up_bias, &call.down_bias}) {
      if (*bias) owners_.push_back(owner_of_memory(**bias));
    }
  }

  // OpenMP keeps a count for each thread, which torch sets at that thread's first use alone.
  void run(void* y) const override {
    static const auto set_threads = omp_set_num_threads_of_torch();
    const int wanted = machine_.threads.count;
    if (static_cast<int>(torch::stable::get_num_threads()) != wanted && set_threads)
      set_threads(wanted);
    ffn_.run(machine_, y);
  }

 private:
  const BoundFfn ffn_;
  std::vector<Tensor> owners_;
  const Machine machine_ = torch_machine();
};

std::unique_ptr<HostFfn> bind_host_ffn(const MoeFfnCall& call) {
  return std::make_unique<FfnForAnotherThread>(call);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) BindHostFfn tq_cpu_host_ffn() {
  return Checked<check_moe_ffn<Panels>, bind_host_ffn>::call;
}

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("moe_matmul", kBoxed<check_moe_matmul<Panels>, run_moe_matmul>);
  m.impl("moe_ffn", kBoxed<check_moe_ffn<Panels>, run_moe_ffn>);
}

}  // namespace tq::cpu
