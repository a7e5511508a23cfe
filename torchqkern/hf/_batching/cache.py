"""transformers' paged cache, with rows in our formats.

It keeps the books as transformers has them: who has which block, shared prefixes, forks and
offloading. A block holds one page of every layer of a kind, and each layer's pool is a view:

    block b:   | layer 0 keys | layer 0 values | layer 1 keys | layer 1 values | ...
"""

import copy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.cache_allocators import (
    FullAttentionCacheAllocator,
)

from torchqkern._kv.batch import BatchRows
from torchqkern._kv.pool import Pool, block_bytes
from torchqkern.hf._batching.layout import FULL, SLIDING, LayerLayout

_TRASH_SECTORS = 2  # which transformers puts first; padding reads block 0
_SHARE_OF_FREE_MEMORY = 0.5
_SPARE = 1.2  # the scheduler admits no new prompt to the last 15% of a cache


class _Blocks(FullAttentionCacheAllocator):
    """For the layers of one kind.

    A window's blocks form a ring. Unlike transformers', it also has room for a step's new tokens,
    which are written before attention reads the old ones.
    """

    def __init__(self, index: int, kind: str, layers: dict[int, LayerLayout], config: Any) -> None:
        self.layer_type, self.layers, size = kind, layers, config.page_size
        self.supports_block_sharing = kind == FULL
        self.ring = sys.maxsize
        if kind == SLIDING:
            window = max(layer.window or 0 for layer in layers.values())
            self.ring = -(-(window - 1 + config.max_batch_tokens) // size)
            self.sliding_window = self.ring * size  # to the cache: the most that a request holds
        self.parts = [block_bytes(each.encodings, each.kv_heads, size) for each in layers.values()]
        # Layers may differ in size, so to transformers they are one.
        self._before_cache_tensor_init(
            index, [0], size, sum(self.parts), config.allow_block_sharing
        )

    def register_cache_tensor(
        self, bytes_per_sector: int, non_trash_bytes: int, cache_tensor: Tensor, pool: Any
    ) -> None:
        self.bytes_per_sector = bytes_per_sector
        self._copy_view = blocks = cache_tensor.view(-1, self.bytes_per_block)
        self._after_cache_tensor_init(non_trash_bytes, bytes_per_sector, cache_tensor, pool)
        size, parts = self.tokens_per_page, blocks.split(self.parts, 1)
        self.rows = {
            i: BatchRows(Pool(each.encodings, len(blocks), each.kv_heads, size, part.device, part))
            for (i, each), part in zip(self.layers.items(), parts, strict=True)
        }

    def blocks_for(self, tokens: int) -> int:
        return min(-(-tokens // self.tokens_per_page), self.ring)

    def _compute_blocks_needed(
        self, allocated_blocks: int, past_length: int, query_length: int
    ) -> int:
        return max(0, self.blocks_for(past_length + query_length) - allocated_blocks)


class BatchCache(PagedAttentionCache):
    """`config` is a ContinuousBatchingConfig with a size, and `context` bounds each request."""

    cache_allocators: dict[str, _Blocks]  # type: ignore[assignment]

    def __init__(
        self, layers: dict[int, LayerLayout], config: Any, context: int, device: torch.device
    ) -> None:
        self._layers, self.context = layers, context
        kinds: Any = SimpleNamespace(layer_types=[_kind(layer) for layer in layers.values()])
        with torch.inference_mode(False):
            super().__init__(kinds, config, device, {}, torch.uint8)
        # The longest request that an empty cache holds.
        self.longest = context if self._holds(context) else self.max_single_request_tokens
        self.max_single_request_tokens = self.longest

    def _create_allocator(self, config: Any, kind: str, index: int, *_: Any) -> _Blocks:  # type: ignore[override]
        layers = {i: layer for i, layer in self._layers.items() if _kind(layer) == kind}
        return _Blocks(index, kind, layers, config)

    def _holds(self, tokens: int) -> bool:
        return self.sectors_for(1, tokens) <= self.num_sectors

    def sectors_for(self, requests: int, tokens: int) -> int:
        return sum(
            -(-requests * kind.blocks_for(tokens) // kind.blocks_per_sector)
            for kind in self.cache_allocators.values()
        )

    def can_hold_request(self, num_tokens: int) -> bool:
        return num_tokens <= self.longest

    def extend_read_and_write_indices(self, *args: Any, **options: Any) -> None:
        """Attention reads the blocks in place."""

    @property
    def nbytes(self) -> int:
        return self.cache_tensor.nbytes


def _kind(layer: LayerLayout) -> str:
    return FULL if layer.window is None else SLIDING


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    memory = psutil.virtual_memory()
    try:  # a container's limit
        left = (
            int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    except (OSError, ValueError):
        return memory.available
    return min(memory.available, left)


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.2f} MiB ({nbytes:,} bytes)"


def sized_cache(
    layers: dict[int, LayerLayout],
    config: Any,
    context: int,
    device: torch.device,
    max_bytes: int | None,
    demand: tuple[int, int] | None,
) -> BatchCache:
    """With room for the `demand`, so many requests of so many tokens, or less if a limit says so.

    A size in `config` is taken as it is. With no demand, the cache fills its limit.
    """
    config = copy.copy(config)
    is_given = config.num_sectors is not None or config.num_blocks is not None
    if not is_given:
        config.num_sectors = 1
    outline = BatchCache(layers, config, context, torch.device("meta"))
    sector, free = outline.bytes_per_sector, _free_bytes(device)
    share = int(free * (config.max_memory_percent or _SHARE_OF_FREE_MEMORY))
    if not is_given:
        config.num_sectors = (max_bytes or share) // sector - _TRASH_SECTORS
        if demand is not None:
            wanted = int(outline.sectors_for(*demand) * _SPARE) + 1
            config.num_sectors = min(config.num_sectors, wanted)
    sectors = max(config.num_sectors or outline.num_sectors, outline.sectors_for(1, 1))
    needed = (sectors + _TRASH_SECTORS) * sector
    if max_bytes is not None and needed > max_bytes:
        what = "the size in the ContinuousBatchingConfig" if is_given else "the smallest KV cache"
        raise ValueError(f"{what} takes {_mebibytes(needed)}, and the cap is {max_bytes:,} bytes")
    if needed > (free if is_given or max_bytes else share):
        raise MemoryError(
            f"a KV cache of {_mebibytes(needed)} is too large for the {_mebibytes(free)} that are "
            f"free on {device}"
        )
    config.num_sectors = sectors
    return BatchCache(layers, config, context, device)
