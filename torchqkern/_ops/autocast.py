"""Under torch.autocast, activations, biases and queries take the autocast dtype.

Scales never do, nor do keys and values, which the kernel reads in their own formats.
"""

from typing import Any

import torch
from torch import Tensor

from torchqkern._backends.layout import FLOAT_DTYPES
from torchqkern._ops import host  # noqa: F401  (defines an op used here)
from torchqkern._ops.library import LIBRARY, ops


def _register(name: str, cast: set[str], device_type: str) -> None:
    op = getattr(ops, name).default
    positions = {i for i, argument in enumerate(op._schema.arguments) if argument.name in cast}
    key = f"Autocast{device_type.upper()}"
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def convert(value: Tensor | None) -> Tensor | None:
        if value is None or value.dtype not in FLOAT_DTYPES:
            return value
        return value.to(torch.get_autocast_dtype(device_type))

    def kernel(*args: Any) -> Tensor:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return op(*(convert(arg) if i in positions else arg for i, arg in enumerate(args)))

    LIBRARY.impl(name, kernel, key)


for _device_type in ("cpu", "cuda", "mps"):
    _register("linear", {"x", "bias"}, _device_type)
    _register("moe_matmul", {"x"}, _device_type)
    _register("moe_ffn", {"x", "gate_up_bias", "down_bias"}, _device_type)
    _register("_moe_ffn_on_host", {"x", "gate_up_bias", "down_bias"}, _device_type)
    _register("attention", {"query"}, _device_type)
    _register("paged_attention", {"query"}, _device_type)
