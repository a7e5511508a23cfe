"""The gradients of attention and of the ops around a KV cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd

from torchqkern._formats import MAX_HEAD_DIM
from torchqkern._ops import attention_backward, autograd
from torchqkern._ops.library import ops


def check_operands(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_dim: int,
    mask: Tensor | None,
    sinks: Tensor | None,
) -> None:
    """The op's checks of shapes, for plain torch, which takes any floats and any head size."""

    def meta(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return torch.empty(x.shape, dtype=dtype, device="meta")

    dim = min(max(key_dim, 1), MAX_HEAD_DIM)
    shapes = [(*x.shape[:-1], dim) for x in (query, key, value)]
    rows = [torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes]
    ops.attention(*rows, "f32", "f32", meta(mask), meta(sinks), 1.0, 0.0, "none", 0)


class _Attention(torch.autograd.Function):
    """Keeps its inputs, and for CUDA's backward kernel copies of its results, which may change."""

    TENSORS = 0, 1, 2, 5, 6, 11  # query, key, value, mask, sinks and logit_offsets

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        with _AutoDispatchBelowAutograd():
            results = ops.attention.default(*args)
        fuses = attention_backward.may_fuse(args[0], args[3:5], args[5], args[11])
        copies = [result.clone() for result in results if fuses]
        ctx.save_for_backward(*(args[i] for i in _Attention.TENSORS), *copies)
        ctx.options = (*args[3:5], *args[7:11])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        wanted = [needed[i] for i in _Attention.TENSORS]
        saved = ctx.saved_tensors
        found = iter(ops._attention_backward(*grads, *saved[:6], *ctx.options, wanted, *saved[6:]))
        return tuple(next(found) if is_needed else None for is_needed in needed)


class _Hadamard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, block: int) -> Tensor:
        ctx.block = block
        with _AutoDispatchBelowAutograd():
            return ops.hadamard.default(x, block)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ops.hadamard(grad, ctx.block), None  # the matrix is symmetric


class _Read(torch.autograd.Function):
    """Only float rows can want a gradient, and reading those is a cast."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        with _AutoDispatchBelowAutograd():
            return ops.kv_read.default(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


def _refusing(name: str, reason: str) -> Callable[..., Any]:
    """Runs an op that has no gradient, so that only a backward pass through it is an error."""
    op = getattr(ops, name).default

    class NoGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
            with _AutoDispatchBelowAutograd():
                return tuple(op(*args))

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> None:
            raise NotImplementedError(reason)

    return NoGradient.apply


autograd.register(
    "_attention_backward",
    _refusing(
        "_attention_backward",
        "torchqkern's attention has second derivatives only for float64 inputs",
    ),
)
paged_attention = autograd.register(
    "paged_attention",
    _refusing(
        "paged_attention",
        "paged attention has no gradient; use torchqkern.scaled_dot_product_attention",
    ),
)
attention = autograd.register("attention", _Attention.apply)
hadamard = autograd.register("hadamard", _Hadamard.apply)
kv_read = autograd.register("kv_read", _Read.apply)
kv_write = autograd.register("kv_write")
kv_write_slots = autograd.register("kv_write_slots")
