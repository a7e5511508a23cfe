"""Gradients. They flow to activations and biases; weights and their scales are frozen.

A backward pass treats the op as the product with the dequantized weight, so the rounding of int8
activations passes straight through.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _AutoDispatchBelowAutograd, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from torchqkern._ops import tiled  # noqa: F401  (defines ops used here)
from torchqkern._ops.library import LIBRARY, ops


def call(op: torch._ops.OpOverload, *args: Any) -> Tensor:
    """op(*args), less the trip through its Python autograd kernel when no gradient is wanted.

    On a small weight, that trip costs more than all the rest of the call.
    """
    if is_compiling() or _wants_gradient(args):
        return op(*args)
    with _AutoDispatchBelowAutograd():
        return op._op(*args)


def _wants_gradient(args: tuple[Any, ...]) -> bool:
    # Forward mode must reach the Function too, which refuses it; else tangents would be lost.
    return (is_grad_enabled() and _any_requires_grad(*args)) or forward_ad._current_level >= 0


def _register(name: str, function: type[torch.autograd.Function] | None = None) -> None:
    """Gives the op its autograd kernel. Without a `function`, its result has no gradient."""
    op = getattr(ops, name).default
    arguments = op._schema.arguments
    defaults = tuple(argument.default_value for argument in arguments)
    frozen = [(i, arg.name) for i, arg in enumerate(arguments) if arg.name.endswith("scales")]

    def kernel(*args: Any) -> Any:
        if _wants_gradient(args):
            for i, argument in frozen:
                if is_grad_enabled() and _any_requires_grad(args[i]):
                    raise RuntimeError(
                        f"{argument} must not require a gradient: quantized weights are frozen"
                    )
            if function is not None:
                return function.apply(*args, *defaults[len(args) :])
        with _AutoDispatchBelowAutograd():
            return op(*args)

    LIBRARY.impl(name, kernel, "Autograd")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, scales: Tensor, *rest: Any) -> Tensor:
        _bias, *ctx.description, _activations = rest
        ctx.save_for_backward(packed, scales)
        with _AutoDispatchBelowAutograd():
            return ops.linear.default(x, packed, scales, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = ops._linear_backward(grad, *ctx.saved_tensors, *ctx.description)
        if ctx.needs_input_grad[3]:
            grad_bias = grad.sum_to_size(grad.shape[-1])
        return grad_x, None, None, grad_bias, None, None, None, None


class _LinearBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, packed: Tensor, scales: Tensor, *rest: Any) -> Tensor:
        ctx.description = rest
        ctx.save_for_backward(packed, scales)
        with _AutoDispatchBelowAutograd():
            return ops._linear_backward.default(grad, packed, scales, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ops.linear(grad, *ctx.saved_tensors, None, *ctx.description, "float"), *[None] * 5


_register("quantize")
_register("dequantize")
_register("embedding")
_register("linear", _Linear)
_register("_linear_backward", _LinearBackward)
