// The CPU bindings of causal_conv and gated_delta.
#include <torch/csrc/stable/library.h>

#include "common/recurrent_calls.h"
#include "cpu/binding.h"
#include "cpu/layer/recurrent.h"

namespace tq::cpu {
namespace {

// The tensors that one call has to copy.
class Copies {
 public:
  const void* dense(const Tensor& t) {
    return held_.emplace_back(as_contiguous(t)).const_data_ptr();
  }
  Tensor dense_rows(const Tensor& t) { return held_.emplace_back(with_dense_rows(t)); }

 private:
  std::vector<Tensor> held_;
};

template <class Call, auto Run>
Tensor run(const Call& call) {
  Copies copies;
  const Tensor y = allocate(call.result_shape(), call.result_type());
  Run(torch_machine(), call.problem(copies, y));
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchqkern, CPU, m) {
  m.impl("causal_conv", kBoxed<check_causal_conv, run<CausalConvCall, causal_conv>>);
  m.impl("gated_delta", kBoxed<check_gated_delta, run<GatedDeltaCall, gated_delta>>);
}

}  // namespace tq::cpu
