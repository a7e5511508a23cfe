"""The kernels that refuse an index out of range.

As with torch's own ops on MPS, the shaders report to torch, which raises at its next sync. The
op's other kernels run meanwhile, and touch nothing outside their tensors. The plain twins wait for
the GPU, and raise at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchqkern._backends.mps.shader import ceil_div, shader, type_code
from torchqkern._backends.mps.trust import Kernel, Samples

# For each argument, its least value, and the start of the message.
_RULES = {
    "ids": (0, "ids must name rows of the weight, got "),
    "expert_ids": (-1, "expert_ids must name experts, or be -1; got "),
    "slots": (-1, "slots must be positions of the pool, or -1; got "),
}
_LENGTHS_RULE = (
    "query_starts must rise from 0 to query's tokens, and key_lengths must fit them, block_table "
    "and any key_mask; they do not at sequence "
)
_BLOCKS_RULE = "block_table must name blocks of the pool, got "


def _refuse_outside(indices: Tensor, first: int, end: int, rule: str) -> None:
    indices = indices.cpu().long()
    if len(outside := indices[(indices < first) | (indices >= end)]):
        raise RuntimeError(f"{rule}{int(outside[0])}")


@dataclass(frozen=True)
class CheckIndices(Kernel):
    """The contiguous `indices` must be below `end`."""

    argument: str

    def launch(self, indices: Tensor, end: int) -> None:
        (first, rule), count = _RULES[self.argument], indices.numel()
        check = shader("check_indices.metal", 2, rule=f'"{rule}"')
        job = [count, type_code(indices), first, end]
        check.launch((ceil_div(count, check.threads), 1, 1), indices, job, error_buf_idx=2)

    def plain(self, indices: Tensor, end: int) -> None:
        first, rule = _RULES[self.argument]
        _refuse_outside(indices, first, end, rule)

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        for dtype in (torch.int32, torch.int64):
            yield torch.arange(_RULES[self.argument][0], 70, dtype=dtype), 70


class PagedSizes(NamedTuple):
    tokens: int
    capacity: int
    window: int
    block_size: int
    blocks: int


@dataclass(frozen=True)
class CheckPaging(Kernel):
    """`starts` and `lengths` are contiguous. Only the blocks that a query sees must exist."""

    def launch(self, table: Tensor, starts: Tensor, lengths: Tensor, sizes: PagedSizes) -> None:
        rules = {"lengths_rule": f'"{_LENGTHS_RULE}"', "blocks_rule": f'"{_BLOCKS_RULE}"'}
        job = [len(table), *sizes, *map(type_code, (table, starts, lengths)), *table.stride()]
        check = shader("attention/check_paging.metal", 1, **rules)
        check.launch((len(table), 1, 1), table, starts, lengths, job, error_buf_idx=4)

    def plain(self, table: Tensor, starts: Tensor, lengths: Tensor, sizes: PagedSizes) -> None:
        bounds = starts.tolist()
        is_whole = (bounds[0], bounds[-1]) == (0, sizes.tokens)
        for n, length in enumerate(lengths.tolist()):
            queries = bounds[n + 1] - bounds[n]
            if not is_whole or not 0 <= queries <= length <= sizes.capacity:
                raise RuntimeError(f"{_LENGTHS_RULE}{n}")
            if queries:
                oldest = max(length - queries + 1 - sizes.window, 0) if sizes.window else 0
                seen = table[n, oldest // sizes.block_size : ceil_div(length, sizes.block_size)]
                _refuse_outside(seen, 0, sizes.blocks, _BLOCKS_RULE)

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        table = torch.tensor([[-1, 2, 0], [9, 9, 9], [1, -1, -1]], dtype=torch.int32)
        starts, lengths = torch.tensor([0, 2, 2, 3]), torch.tensor([12, 5, 4])
        yield table, starts, lengths, PagedSizes(3, 12, 7, 4, 3)
