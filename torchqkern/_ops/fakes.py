"""Fake kernels of the native ops: the shapes that tracing and the meta device need.

They repeat the checks that decide a shape or a device, since a mistake that passes here would
give a tensor of uninitialized memory, or show only when a compiled graph runs.
"""

import torch
from torch import Tensor
from torch.library import register_fake

from torchqkern._backends.layout import FLOAT_DTYPES, packed_shape
from torchqkern._formats import lookup
from torchqkern._ops.library import LIBRARY


def check_float(dtype: torch.dtype, name: str) -> None:
    if dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"{name} must be float32, bfloat16 or float16, got {dtype}")


def check_same_device(packed: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != packed.device:
            raise RuntimeError(
                f"{name} must be on the weight's device, {packed.device}; got {tensor.device}"
            )


def check_shape(tensor: Tensor, name: str, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise RuntimeError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def stack_shape(
    packed: Tensor, scales: Tensor | None, format: str, out_features: int, in_features: int
) -> tuple[int, ...]:
    """Checks a packed weight and gives its leading sizes: () for one matrix."""
    spec = lookup(format)
    spec.check_fits(in_features)
    matrix = packed_shape(spec, out_features, in_features, packed.device)
    if packed.dtype != torch.uint8 or tuple(packed.shape[-len(matrix) :]) != matrix:
        raise RuntimeError(
            f"packed must come from torchqkern.pack on this device: for these features in {format} "
            f"it is uint8 and its shape ends in {matrix}, got {packed.dtype} {tuple(packed.shape)}"
        )
    stack = tuple(packed.shape[: -len(matrix)])
    if scales is not None:
        check_same_device(packed, scales=scales)
        check_shape(scales, "scales", (*stack, spec.scale_count(out_features)))
    return stack


def check_matrix(
    packed: Tensor, scales: Tensor, format: str, out_features: int, in_features: int
) -> None:
    if stack_shape(packed, scales, format, out_features, in_features):
        raise RuntimeError(
            f"packed must be one weight matrix, got a stack of shape {tuple(packed.shape)}"
        )


@register_fake("torchqkern::quantize", lib=LIBRARY)
def _quantize(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    spec = lookup(format)
    *stack, out_features, in_features = weight.shape
    check_float(weight.dtype, "weight")
    spec.check_fits(in_features)
    return (
        weight.new_empty((*stack, out_features, spec.row_bytes(in_features)), dtype=torch.uint8),
        weight.new_empty((*stack, spec.scale_count(out_features)), dtype=torch.float32),
    )


@register_fake("torchqkern::pack", lib=LIBRARY)
def _pack(data: Tensor, format: str, in_features: int) -> Tensor:
    spec = lookup(format)
    *stack, out_features, _ = data.shape
    spec.check_fits(in_features)
    check_shape(data, "data", (*stack, out_features, spec.row_bytes(in_features)))
    return data.new_empty((*stack, *packed_shape(spec, out_features, in_features, data.device)))


@register_fake("torchqkern::unpack", lib=LIBRARY)
def _unpack(packed: Tensor, format: str, out_features: int, in_features: int) -> Tensor:
    stack = stack_shape(packed, None, format, out_features, in_features)
    return packed.new_empty((*stack, out_features, lookup(format).row_bytes(in_features)))


@register_fake("torchqkern::dequantize", lib=LIBRARY)
def _dequantize(
    packed: Tensor,
    scales: Tensor,
    format: str,
    out_features: int,
    in_features: int,
    dtype: torch.dtype,
) -> Tensor:
    check_float(dtype, "dtype")
    stack = stack_shape(packed, scales, format, out_features, in_features)
    return packed.new_empty((*stack, out_features, in_features), dtype=dtype)


@register_fake("torchqkern::embedding", lib=LIBRARY)
def _embedding(
    ids: Tensor,
    packed: Tensor,
    scales: Tensor,
    format: str,
    out_features: int,
    in_features: int,
    dtype: torch.dtype,
) -> Tensor:
    check_same_device(packed, ids=ids)
    check_matrix(packed, scales, format, out_features, in_features)
    check_float(dtype, "dtype")
    if ids.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"ids must be int32 or int64, got {ids.dtype}")
    return packed.new_empty((*ids.shape, in_features), dtype=dtype)


@register_fake("torchqkern::linear", lib=LIBRARY)
def _linear(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    format: str,
    out_features: int,
    in_features: int,
    activations: str | None = None,
) -> Tensor:
    check_same_device(packed, x=x, bias=bias)
    check_matrix(packed, scales, format, out_features, in_features)
    check_float(x.dtype, "x")
    check_shape(x, "x", (*x.shape[:-1], in_features))
    if bias is not None:
        check_shape(bias, "bias", (out_features,))
    return x.new_empty((*x.shape[:-1], out_features))
