"""The ops between a layer's products, each with a composite form in plain torch.

That form serves the devices that have no kernel, and every call that wants a gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import KV_BLOCK, KV_BLOCK_BYTES, KV_DTYPES
from torchqkern._ops import attention, autograd
from torchqkern._ops.library import LIBRARY
from torchqkern.reference import layer as reference

_ROPE = (
    "Tensor qkv, Tensor cos, Tensor sin, int heads, int kv_heads, Tensor? query_weight, "
    "Tensor? key_weight, float eps, float offset"
)
LIBRARY.define(
    "add_norm(Tensor x, Tensor? update, Tensor? update_weight, float update_eps, Tensor? weight, "
    "float eps, float offset, float scale) -> (Tensor, Tensor)"
)
LIBRARY.define(f"rope({_ROPE}) -> (Tensor, Tensor, Tensor)")
LIBRARY.define(
    f"rope_write({_ROPE}, Tensor(a!) key_pool, Tensor(b!) value_pool, Tensor slots, "
    "str key_format, str value_format, Tensor? balance, int key_rotation, int value_rotation, "
    "bool with_offsets) -> (Tensor, Tensor)"
)
LIBRARY.define(
    "route(Tensor x, Tensor norm_weight, float eps, float offset, Tensor router_weight, int top_k, "
    "bool normalize, Tensor? shared_gate) -> (Tensor, Tensor, Tensor, Tensor)"
)


def head_dim(stored: Tensor, format: str) -> int:
    width = stored.shape[-1]
    return width if format in KV_DTYPES else width // KV_BLOCK_BYTES[format] * KV_BLOCK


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


def _register(name: str, composite: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        with torch._C._DisableAutocast():
            return composite(*arguments)

    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    return autograd.register(name, kernel)


add_norm = _register("add_norm", partial(reference.add_norm, wide=torch.float32))
rope = _register("rope", partial(reference.rope, wide=torch.float32))
rope_write = _register("rope_write", _rope_write)
route = _register("route", partial(reference.route, wide=torch.float32))
