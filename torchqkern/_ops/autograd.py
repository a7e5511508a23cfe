"""Gradients. They flow to activations and biases; weights and their scales are frozen.

A backward pass treats the op as the product with the dequantized weight, so the rounding of int8
activations passes straight through.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _AutoDispatchBelowAutograd, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from torchqkern._ops import backward  # noqa: F401  (defines ops used here)
from torchqkern._ops.library import LIBRARY, ops


def _wants_gradient(args: tuple[Any, ...]) -> bool:
    # Forward mode must reach the Function too, which refuses it; else tangents would be lost.
    return (is_grad_enabled() and _any_requires_grad(*args)) or forward_ad._current_level >= 0


def register(name: str, recorded: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Gives an op its autograd kernel, which calls `recorded` when a gradient is wanted.

    Returns a shortcut for eager callers, which takes arguments by position. On a small weight,
    the dispatcher's trip back into Python for that kernel costs more than the rest of the call.
    The shortcut leaves the version of a tensor that the op writes to its caller.
    """
    op = getattr(ops, name).default
    arguments = op._schema.arguments
    defaults = tuple(argument.default_value for argument in arguments)
    frozen = [(i, arg.name) for i, arg in enumerate(arguments) if arg.name.endswith("scales")]
    written = [i for i, arg in enumerate(arguments) if arg.alias_info and arg.alias_info.is_write]

    def kernel(*args: Any) -> Any:
        for i in written:
            if is_grad_enabled() and args[i].requires_grad:
                raise RuntimeError(f"{arguments[i].name} must not require a gradient")
            torch.autograd.graph.increment_version(args[i])
        if _wants_gradient(args):
            for i, argument in frozen:
                if is_grad_enabled() and _any_requires_grad(args[i]):
                    raise RuntimeError(
                        f"{argument} must not require a gradient: quantized weights are frozen"
                    )
            if recorded is not None:
                return recorded(*args, *defaults[len(args) :])
        with _AutoDispatchBelowAutograd():
            return op(*args)

    def shortcut(*args: Any) -> Any:
        if is_compiling():
            return op(*args)
        if recorded is not None and _wants_gradient(args):
            return recorded(*args, *defaults[len(args) :])
        with _AutoDispatchBelowAutograd():
            return op._op(*args)

    LIBRARY.impl(name, kernel, "Autograd")
    return shortcut


def register_transpose(name: str, product: Callable[..., Tensor]) -> None:
    """For second derivatives: the gradient of a backward op is `product`, on the same arguments."""
    op = getattr(ops, name).default

    class Transpose(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, grad: Tensor, *rest: Any) -> Tensor:
            ctx.save_for_backward(*rest[:-4])
            ctx.description = rest[-4:]
            with _AutoDispatchBelowAutograd():
                return op(grad, *rest)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            rest = (*ctx.saved_tensors, *ctx.description)
            return product(grad, *rest), *[None] * len(rest)

    register(name, Transpose.apply)


class _Linear(torch.autograd.Function):
    """Takes apart only the arguments that may have a gradient, as each one costs time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, args: tuple[Any, ...]) -> Tensor:
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(*args[1:3])
            ctx.description = args[4:8]
        with _AutoDispatchBelowAutograd():
            return _linear_op(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = ops._linear_backward(grad, *ctx.saved_tensors, *ctx.description)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.sum_to_size(grad.shape[-1])
        return grad_x, grad_bias, None


_linear_op = ops.linear.default._op
# Function.apply is a Python wrapper around this one, for torch.func; it takes an eighth of a call.
_apply_linear = super(torch.autograd.Function, _Linear).apply  # type: ignore[attr-defined]


def _recorded_linear(*args: Any) -> Tensor:
    apply = _Linear.apply if torch._C._are_functorch_transforms_active() else _apply_linear
    return apply(args[0], args[3], args)


register("quantize")
register("dequantize")
register_transpose("_linear_backward", lambda *a: ops.linear(*a[:3], None, *a[3:-1], "float"))
embedding = register("embedding")
linear = register("linear", _recorded_linear)
