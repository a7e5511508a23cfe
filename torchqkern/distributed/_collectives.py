"""torch.distributed's collectives, with the gradients of tensor parallelism.

Every rank computes the same loss from the same replicated values. So the gradient of a sum over
ranks is passed on as it is, and a replicated input's is the sum of the ranks' shares. Those of
torch.distributed.nn take each rank's loss as its own, and would be world_size times too large.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchqkern.distributed._split import span

if TYPE_CHECKING:
    Group = dist.ProcessGroup | None


def checked_group(group: Group, name: str = "group") -> dist.ProcessGroup:
    """None becomes today's default group, so that no later one, of other ranks, is taken for it."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "sharding needs a process group: start the program with torchrun, and call "
            "torch.distributed.init_process_group() first"
        )
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{name} must be a ProcessGroup that this process is in, such as a DeviceMesh's "
            f"get_group(); got {type(group).__name__}"
        )
    return group


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """A new tensor, added up in FP32."""
    total = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


class Sum(torch.autograd.Function):
    """From each rank's share to the whole."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return all_reduce(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Share.apply(grad, ctx.group), None


class Share(torch.autograd.Function):
    """Marks where a replicated value enters work that the ranks share."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Sum.apply(grad, ctx.group), None


class Gather(torch.autograd.Function):
    """Joins the ranks' features, whose counts are `sizes`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: tuple[int, ...], rank: int, group: Group) -> Tensor:
        ctx.place = sizes, rank, group
        padded = F.pad(x, (0, max(sizes) - sizes[rank])).contiguous()  # gloo takes one shape
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[..., :size] for part, size in zip(parts, sizes, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return Select.apply(grad, *ctx.place), None, None, None


class Select(torch.autograd.Function):
    """This rank's features of a replicated value."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: tuple[int, ...], rank: int, group: Group) -> Tensor:
        ctx.place = sizes, rank, group
        return x.narrow(-1, *span(sizes, rank)).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return Gather.apply(grad, *ctx.place), None, None, None
