"""The ops between a layer's products, each with a composite form in plain torch.

That form serves the devices that have no kernel, and every call that wants a gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._backends.layout import head_dim
from torchqkern._backends.schemas import checks
from torchqkern._ops import attention, autograd, fakes
from torchqkern._ops.library import LIBRARY
from torchqkern.reference import layer as reference
from torchqkern.reference import recurrent

MAX_TAPS, MAX_STATE_SIDE = 8, 128  # as in csrc/common/recurrent.h


def _turned(x: Tensor, pool: Tensor, format: str, rotation: int) -> Tensor:
    x = F.pad(x, (0, head_dim(pool, format) - x.shape[-1]))
    return attention.hadamard(x, rotation) if rotation else x  # type: ignore[no-any-return]


def _rope_write(*arguments: Any) -> tuple[Tensor, Tensor]:
    key_pool, value_pool, slots, key_format, value_format = arguments[9:14]
    balance, key_rotation, value_rotation, with_offsets = arguments[14:]
    q, k, v = (x.float() for x in reference.rope(*arguments[:9], wide=torch.float32))
    q, k, offsets = reference.balanced(q, k, balance)
    q, k = (_turned(x, key_pool, key_format, key_rotation) for x in (q, k))
    v = _turned(v, value_pool, value_format, value_rotation)
    attention.kv_write_slots(key_pool, k, slots, key_format)
    attention.kv_write_slots(value_pool, v, slots, value_format)
    offsets = offsets.contiguous() if with_offsets else offsets.new_empty(0)
    return q.to(arguments[0].dtype).contiguous(), offsets


def register(name: str, composite: Callable[..., Any]) -> Callable[..., Any]:
    """Gives an op its composite form, and returns its shortcut."""

    def checked(check: Callable[..., None], *arguments: Any) -> Any:
        check(*arguments)
        with torch._C._DisableAutocast():
            return composite(*arguments)

    LIBRARY.impl(name, partial(checked, getattr(checks, name).default), "CompositeExplicitAutograd")
    # A call that wants a gradient may be traced.
    return autograd.register(name, partial(checked, lambda *given: fakes.check(name, given)))


add_norm = register("add_norm", partial(reference.add_norm, wide=torch.float32))
rope = register("rope", partial(reference.rope, wide=torch.float32))
rope_write = register("rope_write", _rope_write)
route = register("route", partial(reference.route, wide=torch.float32))
causal_conv = register("causal_conv", partial(recurrent.causal_conv, wide=torch.float32))
gated_delta = register("gated_delta", partial(recurrent.gated_delta, wide=torch.float32))
