"""The linear layers that torch users have without torchqkern."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

Layer = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class TorchPeer:
    make: Callable[[torch.Tensor], Layer]
    dtype: torch.dtype  # of the weight that it is made from, and of its input
    bits: float  # held for each weight
    tolerance: float  # the 4-bit peers round the weight again


def _dense(weight: torch.Tensor) -> Layer:
    return partial(F.linear, weight=weight.clone())


def _int4(weight: torch.Tensor, group: int = 32) -> Layer:
    """ATen's weight-only kernel, which torchao's int4 layout for CPU calls."""
    groups = weight.float().unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / 15
    codes = ((groups - low) / scale).round().int().flatten(1)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    affine = torch.cat([scale, low + 8 * scale], -1).transpose(0, 1).to(weight.dtype).contiguous()
    return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, group, affine)


def _nf4(weight: torch.Tensor) -> Layer:
    try:
        from bitsandbytes.nn import Linear4bit
    except ImportError:
        raise SystemExit("--torch nf4 needs bitsandbytes: pip install bitsandbytes") from None
    layer = Linear4bit(
        weight.shape[1], weight.shape[0], bias=False, compute_dtype=weight.dtype, quant_type="nf4"
    )
    layer.weight.data = weight.clone()
    return layer.to("cpu").eval()


PEERS = {
    "fp32": TorchPeer(_dense, torch.float32, 32, 1e-4),
    "bf16": TorchPeer(_dense, torch.bfloat16, 16, 1e-2),
    "int4": TorchPeer(_int4, torch.bfloat16, 5, 0.15),
    "nf4": TorchPeer(_nf4, torch.bfloat16, 4.5, 0.15),
}
