"""The products with a layer's norm, activation and residual around them, in float64."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchqkern.reference.moe import ALPHA, LIMIT, Weight, activate, moe_ffn
from torchqkern.reference.ops import linear


def fused_linear(
    x: Tensor,
    weights: Sequence[Weight],
    biases: Sequence[Tensor | None],
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
    activation: str | None = None,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
) -> Tensor:
    """x (tokens, K) through each weight, side by side, rounded once to x's dtype.

    With `activation`, the two halves of that are gate and up.
    """
    wide = x.double()
    if norm_weight is not None:
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        wide = wide * (offset + norm_weight.double())
    pairs = zip(weights, biases, strict=True)
    y = torch.cat(
        [linear(wide, data, scales, b, format) for (data, scales, format), b in pairs], -1
    )
    if activation is not None:
        y = activate(y, activation, ALPHA, LIMIT)
    return (y if residual is None else residual + residual_scale * y).to(x.dtype)


def fused_moe_ffn(
    x: Tensor,
    *arguments: Any,
    residual: Tensor | None = None,
    residual_scale: float = 1.0,
    shared: Tensor | None = None,
    shared_weight: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`moe_ffn` of the other arguments, with a shared expert's output, added to the residual."""
    y = moe_ffn(x.double(), *arguments, **options)
    if shared is not None:
        y = y + shared.double() * (1 if shared_weight is None else shared_weight[:, None])
    return (y if residual is None else residual + residual_scale * y).to(x.dtype)
