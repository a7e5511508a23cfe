"""What the attention benchmarks share: random causal attention over a cache, and its result."""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torchqkern as tq
from benchmarks.ceilings import copies_for
from benchmarks.timing import Calls, check

SOFTCAP = 50.0
LENGTHS = {"prefill": 2048, "decode": 8192}
CHECKED_QUERIES = 16  # the last ones


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    dim: int


def eager(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, softcap: float | None) -> Tensor:
    """The steps of transformers' eager attention for Gemma 2."""
    groups = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    logits = query @ key.mT * query.shape[-1] ** -0.5
    if softcap is not None:
        logits = (logits / softcap).tanh() * softcap
    return (logits + mask).softmax(-1, dtype=torch.float32).to(query.dtype) @ value


class Case:
    """One sequence: at prefill every position is a query, and at decode the last."""

    def __init__(self, heads: Heads, phase: str, format: str, dtype: torch.dtype) -> None:
        length = LENGTHS[phase]
        queries = length if phase == "prefill" else 1
        self.query = torch.randn(1, heads.query, queries, heads.dim, dtype=dtype)
        # Plain blocks, which the peers' ops read too.
        self.cache = tq.KVCache(1, heads.kv, heads.dim, format, format, rotate=False)
        self.cache.append(*torch.randn(2, 1, heads.kv, length, heads.dim, dtype=dtype))
        self.copies = 1 if phase == "prefill" else copies_for(self.cache.nbytes)
        self.mask = torch.full((queries, length), -torch.inf).triu_(length - queries + 1)
        self.multiply_adds = 2 * heads.query * heads.dim * int(self.mask.isfinite().sum())

    def floats(self, dtype: torch.dtype) -> list[Tensor]:
        """New copies of the keys and the values that the cache holds."""
        return [
            x.dequantize(dtype) if isinstance(x, tq.QuantTensor) else x.to(dtype, copy=True)
            for x in (self.cache.keys, self.cache.values)
        ]

    def stored(self) -> tuple[Tensor, Tensor]:
        """The same as GGML stores them: (kv_heads, positions, a row)."""
        keys, values = (
            x.to_ggml() if isinstance(x, tq.QuantTensor) else x
            for x in (self.cache.keys, self.cache.values)
        )
        return keys[0], values[0]

    def check(self, name: str, result: Tensor, softcap: float | None, tolerance: float) -> None:
        last = slice(-CHECKED_QUERIES, None)
        key, value = self.floats(torch.float32)
        expected = eager(self.query[:, :, last].float(), key, value, self.mask[last], softcap)
        check(name, result[:, :, last], expected, tolerance)

    def ours(self) -> Calls:
        caches = [copy.deepcopy(self.cache) for _ in range(self.copies)]
        calls = [partial(cache.attend, self.query, softcap=SOFTCAP) for cache in caches]
        self.check(f"ours with {self.cache.key_format}", calls[0](), SOFTCAP, 5e-3)
        return calls
