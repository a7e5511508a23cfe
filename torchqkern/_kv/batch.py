"""BatchStep: any number of new positions for each of many sequences, planned once for all layers.

Each token is a row of its own, as each sequence's one token is in a DecodeStep, so a layer runs
both alike. Whoever owns the blocks says which ones each sequence has. If they are too few for its
length they form a ring, as a window's do in step.py.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchqkern._kv.checks import check_floats
from torchqkern._kv.pool import Places, Pool
from torchqkern._kv.step import Step

NO_SLOT = -1


def upload(numbers: np.ndarray, target: Tensor) -> None:
    """Without waiting for a GPU."""
    source = torch.from_numpy(numbers)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=target.is_cuda)


def positions_of(pasts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of each token, for sequences that have `pasts` positions and gain `counts`."""
    return np.arange(counts.sum()) + np.repeat(pasts + counts - counts.cumsum(), counts)


class BatchRows:
    """One layer's pool. Sequences share blocks, so all have one balance: that of `pool.keys`."""

    def __init__(self, pool: Pool) -> None:
        self.pool, self.keys, self.values = pool, pool.keys, pool.values

    def expect(self, tokens: int) -> None:
        """Gives the keys a balance for each token, as the ops take it."""
        if (balance := self.keys.balance) is not None and len(balance) != tokens:
            self.keys = self.keys.with_balance(balance[:1].expand(tokens, -1, -1, -1))

    def check(self, key: Tensor, value: Tensor) -> None:
        check_floats(key, "key", self.pool.key_rows)
        check_floats(value, "value", self.pool.key_rows)


class BatchStep(Step):
    """Buffers for `tokens` tokens of `sequences` sequences, each within `width` blocks."""

    def __init__(
        self, tokens: int, sequences: int, width: int, block_size: int, device: torch.device
    ) -> None:
        self._sizes = [tokens, sequences + 1, sequences, sequences * width]
        self._block_size = block_size
        self._buffer = torch.empty(sum(self._sizes), dtype=torch.int64, device=device)
        self.slots, starts, lengths, table = self._buffer.split(self._sizes)
        self.places = Places(table.view(sequences, width), starts, lengths)

    def plan(self, blocks: Sequence[Sequence[int]], pasts: np.ndarray, counts: np.ndarray) -> None:
        """Any sequences beyond those given get one token, which sees block 0 and is not kept."""
        numbers = np.zeros(len(self._buffer), np.int64)
        slots, starts, lengths, table = np.split(numbers, np.cumsum(self._sizes[:-1]))
        table, given, size = table.reshape(len(lengths), -1), len(blocks), self._block_size
        lengths[:given], lengths[given:] = pasts + counts, 1
        starts[1 : given + 1], starts[given + 1 :] = counts, 1
        starts[:] = starts.cumsum()
        for row, own, needed in zip(table, blocks, (-(-lengths // size)).tolist(), strict=False):
            row[:needed] = own[:needed] if len(own) >= needed else np.resize(own, needed)
        index, offset = np.divmod(positions_of(pasts, counts), size)
        slots[: len(index)] = table[np.repeat(np.arange(given), counts), index] * size + offset
        slots[len(index) :] = NO_SLOT
        upload(numbers, self._buffer)
