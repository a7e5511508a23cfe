"""The ops. `data` is uint8 (..., out_features, bytes a row); `scales` is FP32."""

import torch
from torch import Tensor

from torchqkern._formats import lookup
from torchqkern.reference import fpx, ggml


def quantize(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """(data, scales) of an FPx format.

    A GGML format fixes how blocks decode, not how they are chosen: its quantizer is a search,
    judged by its error alone.
    """
    spec = lookup(format)
    if not spec.is_fpx:
        raise ValueError(f"format must be FPx, such as fp6: {spec.name} has no one right encoding")
    return fpx.encode(weight, spec)


def dequantize(
    data: Tensor,
    scales: Tensor,
    format: str,
    in_features: int,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """(..., out_features, in_features): decoded in FP32, then rounded once to `dtype`."""
    spec = lookup(format)
    spec.check_fits(in_features)
    if data.shape[-1] != spec.row_bytes(in_features):
        raise ValueError(
            f"data must have {spec.row_bytes(in_features)} bytes a row for {in_features} weights "
            f"in {spec.name}, got {data.shape[-1]}"
        )
    if spec.is_fpx:
        return fpx.decode(data, scales, spec, in_features).to(dtype)
    values = ggml.decode(data, spec)
    return (values * scales[..., None] if spec.has_row_scales else values).to(dtype)


def linear(x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None, format: str) -> Tensor:
    """The float64 product with the dequantized weight, which both `activations` modes approach.

    The result has x's dtype; pass a float64 x to keep it unrounded.
    """
    y = x.double() @ dequantize(data, scales, format, x.shape[-1], torch.float64).T
    return (y if bias is None else y + bias).to(x.dtype)


def embedding(
    ids: Tensor,
    data: Tensor,
    scales: Tensor,
    format: str,
    in_features: int,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """(*ids.shape, in_features): the dequantized rows that `ids` names."""
    return dequantize(data, scales, format, in_features, dtype)[ids]
