"""Checks that the ranks hold one model and run one input. If not, their sums would be garbage."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchqkern._stored import checksum
from torchqkern._weights.tensor import QuantTensor
from torchqkern.distributed._module import ShardedModule

if TYPE_CHECKING:
    from torchqkern.distributed._collectives import Group

_SEED = "give every rank the same torch.manual_seed"


def _fingerprint(value: Tensor) -> tuple[Any, ...]:
    if isinstance(value, QuantTensor):
        return value.shape, value.dtype, value.format, checksum(value._canonical(), value._scales)
    return value.shape, value.dtype, checksum(value.detach().contiguous())


def check_same_model(model: nn.Module, group: Group) -> None:
    """Every rank raises, or none does."""
    mine = {
        name: _fingerprint(value)
        for path, module in model.named_modules()
        if not isinstance(module, ShardedModule)
        for name, value in module.named_parameters(path, recurse=False)
    }
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group)
    first = everyone[0]
    for rank, theirs in enumerate(everyone):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"model must be the same on every rank, and {name} differs between ranks 0 and "
                    f"{rank}: load the same weights, and {_SEED} before making random ones"
                )


class SameTokens:
    """A hook before the input embedding. Ranks that sample with their own seeds stop here."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not args:
            return
        ids = args[0].flatten().long() + 1
        digest = (ids * torch.arange(1, len(ids) + 1, device=ids.device)).sum()
        extremes = torch.stack([digest, -digest])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        torch._assert_async(  # which needs no sync on a GPU
            extremes.sum() == 0,
            f"the ranks of a sharded model must be given the same tokens; to sample, {_SEED}",
        )
