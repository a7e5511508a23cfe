"""The products with a layer's norm, activation and residual around them.

Each has a composite form, which serves the devices that have no kernel, and gives the gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchqkern._ops.layer import register
from torchqkern._ops.library import ops
from torchqkern.reference.moe import ALPHA, LIMIT, activate


def _with_residual(y: Tensor, residual: Tensor | None, scale: float) -> Tensor:
    return y if residual is None else torch.add(residual.float(), y, alpha=scale)


def _linear(
    x: Tensor,
    packed: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    formats: str,
    out_features: Sequence[int],
    in_features: int,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    activation: str | None,
    residual: Tensor | None,
    residual_scale: float,
    activations: str | None,
) -> Tensor:
    if norm_weight is not None:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        x = (wide * (offset + norm_weight.float())).to(x.dtype)
    weights = zip(packed, scales, biases, formats.split(), out_features, strict=True)
    parts = [ops.linear(x, *weight, in_features, activations) for weight in weights]
    y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    if activation is not None:
        y = activate(y.float(), activation, ALPHA, LIMIT)
    return _with_residual(y, residual, residual_scale).to(x.dtype).contiguous()


def _moe_ffn(x: Tensor, *rest: Any) -> Tensor:
    *arguments, residual, residual_scale, shared, shared_weight = rest
    y = ops.moe_ffn(x, *arguments)
    if shared is not None:
        y = y + shared.float() * (1 if shared_weight is None else shared_weight[:, None])
    return _with_residual(y, residual, residual_scale).to(x.dtype).contiguous()


fused_linear = register("fused_linear", _linear)
fused_moe_ffn = register("fused_moe_ffn", _moe_ffn)
