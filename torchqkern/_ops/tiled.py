"""Ops that dequantize a few panels at a time, so that they never hold a whole float weight.

They are ops, not plain functions, to keep torch.compile from unrolling their loops and from
saving the dequantized tiles for the backward pass.
"""

import torch
from torch import Tensor
from torch.library import register_fake

from torchqkern._ops.fakes import check_float, check_matrix, check_same_device
from torchqkern._ops.layout import PANEL_ROWS, panel_count
from torchqkern._ops.library import LIBRARY, ops

TILE_WEIGHTS = 1 << 21

LIBRARY.define(
    "_linear_backward(Tensor grad, Tensor packed, Tensor scales, str format, int out_features, "
    "int in_features) -> Tensor"
)


def _panels_in_a_tile(in_features: int) -> int:
    return max(1, TILE_WEIGHTS // max(1, PANEL_ROWS * in_features))


@register_fake("torchqkern::embedding", lib=LIBRARY)
def _empty_embedding(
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


def _embedding(
    ids: Tensor,
    packed: Tensor,
    scales: Tensor,
    format: str,
    out_features: int,
    in_features: int,
    dtype: torch.dtype,
) -> Tensor:
    """For a device with no kernel: decodes the panel that holds each row, and keeps that row.

    A check of the ids would need a sync; gathering the scales asserts, as F.embedding does.
    """
    result = _empty_embedding(ids, packed, scales, format, out_features, in_features, dtype)
    if result.numel() == 0:
        return result
    ids = ids.reshape(-1)
    step = _panels_in_a_tile(in_features)
    for some, rows in zip(ids.split(step), result.view(-1, in_features).split(step), strict=True):
        if scales.numel():
            panel_scales = scales.index_select(0, some)[:, None].repeat(1, PANEL_ROWS)
        else:
            panel_scales = scales.new_empty(len(some), 0)
        panels = packed.index_select(0, some // PANEL_ROWS).unsqueeze(1)
        decoded = ops.dequantize(panels, panel_scales, format, PANEL_ROWS, in_features, dtype)
        rows.copy_(decoded[torch.arange(len(some), device=ids.device), some % PANEL_ROWS])
    return result


@register_fake("torchqkern::_linear_backward", lib=LIBRARY)
def _fake_linear_backward(
    grad: Tensor, packed: Tensor, scales: Tensor, format: str, out_features: int, in_features: int
) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], in_features))


def _linear_backward(
    grad: Tensor, packed: Tensor, scales: Tensor, format: str, out_features: int, in_features: int
) -> Tensor:
    """grad (..., out_features) @ weight, summed in FP32 over tiles of rows."""
    tokens = grad.shape[:-1]
    # cuBLAS multiplies 16-bit floats into an FP32 result; the CPU needs FP32 operands for that.
    dtype = grad.dtype if grad.is_cuda else torch.float32
    flat = grad.reshape(tokens.numel(), out_features).to(dtype)
    total = flat.new_zeros((len(flat), in_features), dtype=torch.float32)
    step = _panels_in_a_tile(in_features)
    for panel in range(0, panel_count(out_features), step):
        rows = slice(panel * PANEL_ROWS, min((panel + step) * PANEL_ROWS, out_features))
        count = rows.stop - rows.start
        tile = ops.dequantize(
            packed[panel : panel + step], scales[rows], format, count, in_features, dtype
        )
        if dtype == torch.float32:
            total.addmm_(flat[:, rows], tile)
        else:
            total += torch.mm(flat[:, rows], tile, out_dtype=torch.float32)
    return total.to(grad.dtype).view(*tokens, in_features)


LIBRARY.impl("embedding", _embedding, "CompositeExplicitAutograd")
LIBRARY.impl("_linear_backward", _linear_backward, "CompositeExplicitAutograd")
