// How the CUDA library has the CPU library compute moe_ffn, for experts that stay on the CPU.
#pragma once

#include <memory>

#include "common/moe_calls.h"

namespace tq {

// A checked call on CPU tensors, which it keeps alive. Destroying it may take Python's lock.
class HostFfn {
 public:
  virtual ~HostFfn() = default;
  // Computes from what the tensors hold now, on as many of torch's threads as the call was made
  // with. Any thread may call it: it does not enter the dispatcher, Python or CUDA.
  virtual void run(void* y) const = 0;
};

template <class... Arguments>
auto binder_for(MoeFfnCall (*check)(Arguments...)) -> std::unique_ptr<HostFfn> (*)(Arguments...);

// Takes moe_ffn's arguments. x, expert_ids and router_weights must be contiguous.
using BindHostFfn = decltype(binder_for(std::declval<decltype(&check_moe_ffn<void>)>()));

}  // namespace tq
