"""The backward pass of linear. It dequantizes a few panels at a time, never a whole weight.

It is an op, not a plain function, to keep torch.compile from unrolling its loop and from saving
the dequantized tiles for the backward pass.
"""

import torch
from torch import Tensor
from torch.library import register_fake

from torchqkern._backends.layout import PANEL_ROWS, TILE_WEIGHTS, panel_count
from torchqkern._ops.library import LIBRARY, ops

LIBRARY.define(
    "_linear_backward(Tensor grad, Tensor packed, Tensor scales, str format, int out_features, "
    "int in_features) -> Tensor"
)


def _panels_in_a_tile(in_features: int) -> int:
    return max(1, TILE_WEIGHTS // max(1, PANEL_ROWS * in_features))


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


LIBRARY.impl("_linear_backward", _linear_backward, "CompositeExplicitAutograd")
