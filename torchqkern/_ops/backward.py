"""The backward products of linear and moe_matmul: a gradient times the weight itself.

CUDA has a kernel that rounds as its 16-bit forward ones do. Otherwise a few panels are dequantized
at a time, never a whole weight. These are ops, not plain functions, to keep torch.compile from
unrolling their loops and from saving the dequantized tiles.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_fake

from torchqkern._backends import cuda
from torchqkern._backends.layout import PANEL_ROWS, TILE_WEIGHTS, panel_count
from torchqkern._ops.library import LIBRARY, ops

_WEIGHT = "Tensor packed, Tensor scales, str format, int out_features, int in_features"
_CUDA_TILE_WEIGHTS = 1 << 25  # enough for cuBLAS to fill a GPU

LIBRARY.define(f"_linear_backward(Tensor grad, {_WEIGHT}, str? activations) -> Tensor")
LIBRARY.define(
    f"_moe_matmul_backward(Tensor grad, Tensor expert_ids, {_WEIGHT}, str? activations) -> Tensor"
)
# CUDA's own, which only those two call.
LIBRARY.define(f"_backward_product(Tensor grad, Tensor? expert_ids, {_WEIGHT}) -> Tensor")


def _fake(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], rest[-2]))


def _has_kernel(grad: Tensor, activations: str | None) -> bool:
    return cuda.runs(grad) and (grad.dtype != torch.float32 or activations == "int8")


def _in_tiles(
    grad: Tensor, packed: Tensor, scales: Tensor, format: str, out_features: int, in_features: int
) -> Tensor:
    """grad (tokens, out_features) @ weight, in FP32."""
    wide = grad.float()
    total = wide.new_zeros((len(grad), in_features))
    weights = _CUDA_TILE_WEIGHTS if grad.is_cuda else TILE_WEIGHTS
    step = max(1, weights // max(1, PANEL_ROWS * in_features))
    for panel in range(0, panel_count(out_features), step):
        rows = slice(panel * PANEL_ROWS, min((panel + step) * PANEL_ROWS, out_features))
        sizes = rows.stop - rows.start, in_features
        tile = ops.dequantize(
            packed[panel : panel + step], scales[rows], format, *sizes, wide.dtype
        )
        total.addmm_(wide[:, rows], tile)
    return total.to(grad.dtype)


def _linear_backward(grad: Tensor, *rest: Any) -> Tensor:
    *weight, activations = rest
    flat = grad.reshape(grad.shape[:-1].numel(), grad.shape[-1])
    if _has_kernel(grad, activations):
        result = ops._backward_product(flat, None, *weight)
    else:
        result = _in_tiles(flat, *weight)
    return result.view(*grad.shape[:-1], weight[-1])


def _moe_matmul_backward(
    grad: Tensor, expert_ids: Tensor, packed: Tensor, scales: Tensor, *rest: Any
) -> Tensor:
    """grad (tokens, top_k, out_features) to (tokens, top_k, in_features)."""
    *description, activations = rest
    if _has_kernel(grad, activations):
        return ops._backward_product(grad, expert_ids, packed, scales, *description)
    result = grad.new_zeros((*expert_ids.shape, description[-1]))
    for expert in expert_ids[expert_ids != -1].unique().tolist():
        chosen = (expert_ids == expert).nonzero(as_tuple=True)
        result[chosen] = _in_tiles(grad[chosen], packed[expert], scales[expert], *description)
    return result


for _backward in (_linear_backward, _moe_matmul_backward):
    register_fake(f"torchqkern::{_backward.__name__}", _fake, lib=LIBRARY)
    LIBRARY.impl(_backward.__name__, _backward, "CompositeExplicitAutograd")
