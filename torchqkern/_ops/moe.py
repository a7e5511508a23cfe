"""The gradients of the MoE ops."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd

from torchqkern._backends.cuda import for_widened
from torchqkern._backends.schemas import FfnArguments
from torchqkern._ops import autograd
from torchqkern._ops.library import ops
from torchqkern.reference.moe import activate


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        ctx.save_for_backward(*rest[:3])
        ctx.description, ctx.x_is_shared = rest[3:7], x.dim() == 2
        with _AutoDispatchBelowAutograd():
            return ops.moe_matmul.default(x, *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = ops._moe_matmul_backward(grad, *ctx.saved_tensors, *ctx.description)
        return grad_x.sum(1) if ctx.x_is_shared else grad_x, *[None] * 7


def _unfused_ffn(a: FfnArguments) -> Tensor:
    """moe_ffn from differentiable parts, in FP32."""
    *first, down = a.weights()
    x, ids, mode = a.x.float(), a.expert_ids, for_widened(a.x, a.x.dtype, "float")
    gate_up = torch.cat([ops.moe_matmul(x, ids, *weight, mode) for weight in first], dim=-1)
    if a.gate_up_bias is not None:
        gate_up = gate_up + a.gate_up_bias.float()[ids]
    outputs = ops.moe_matmul(activate(gate_up, a.activation, a.alpha, a.limit), ids, *down, mode)
    if a.down_bias is not None:
        outputs = outputs + a.down_bias.float()[ids]
    weights = torch.where(ids == -1, 0, a.router_weights.float())
    return (weights[..., None] * outputs).sum(1)


class _Ffn(torch.autograd.Function):
    """The forward pass stays fused and keeps only its inputs; the backward pass recomputes."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in args]
        with _AutoDispatchBelowAutograd():
            return ops.moe_ffn.default(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        args = [
            c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)
        ]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        with torch.enable_grad():
            # Fresh views, or x's gradient would count its path through router_weights twice.
            for i in wanted:
                args[i] = args[i].view_as(args[i])
            y = _unfused_ffn(FfnArguments(*args))
        grads = torch.autograd.grad(
            y, [args[i] for i in wanted], grad.to(y.dtype), create_graph=torch.is_grad_enabled()
        )
        return tuple(map(dict(zip(wanted, grads, strict=True)).get, range(len(args))))


autograd.register_transpose("_moe_matmul_backward", lambda *a: ops.moe_matmul(*a[:-1], "float"))
matmul = autograd.register("moe_matmul", _Matmul.apply)
ffn = autograd.register("moe_ffn", _Ffn.apply)
