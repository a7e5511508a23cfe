"""moe_ffn for tokens on a GPU and experts on the CPU. csrc/cuda/host queues it on a stream."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from torchqkern._backends import cuda
from torchqkern._ops import autograd, moe
from torchqkern._ops.library import LIBRARY, ops

LIBRARY.define("_moe_ffn_on_host(" + str(ops.moe_ffn.default._schema).partition("(")[2])


@register_fake("torchqkern::_moe_ffn_on_host", lib=LIBRARY)
def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _waiting(x: Tensor, expert_ids: Tensor, router_weights: Tensor, *rest: Any) -> Tensor:
    """Waits for the device, and has gradients."""
    home, kind = rest[0].device, x.device.type
    with torch.autocast("cpu", torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)):
        y = moe.ffn(x.to(home), expert_ids.to(home), router_weights.to(home), *rest)
    return y.to(x.device)


_queued = autograd.register("_moe_ffn_on_host", _waiting)


def ffn(x: Tensor, expert_ids: Tensor, router_weights: Tensor, gate: Tensor, *rest: Any) -> Tensor:
    """Takes moe_ffn's arguments."""
    can_queue = x.is_cuda and gate.is_cpu and cuda.is_loaded()
    return (_queued if can_queue else _waiting)(x, expert_ids, router_weights, gate, *rest)


def wait() -> None:
    """Until queued calls have read their weights, so that those may be overwritten."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):  # to wait for an unused device would start it
            torch.cuda.synchronize(index)
