"""Times many sequences in one paged cache, with no scheduler and no sampling."""

import time

import torch

from torchqkern.cli import _devices
from torchqkern.cli._engine import Engine


class Sequences:
    """`count` of them, each with blocks for `length` tokens. It runs as `engine` is set to."""

    def __init__(self, engine: Engine, count: int, length: int) -> None:
        from transformers import ContinuousBatchingConfig
        from transformers.generation.continuous_batching.requests import RequestState

        from torchqkern.hf._batching.cache import sized_cache
        from torchqkern.hf._batching.layout import Settings, check_model, layout_of
        from torchqkern.hf._batching.manager import BLOCK_SIZE
        from torchqkern.hf._batching.steps import Steps

        model, self.engine = engine.model, engine
        check_model(model)
        layers = layout_of(model, Settings(engine.type_k, engine.type_v))
        config = ContinuousBatchingConfig(
            page_size=BLOCK_SIZE, max_batch_tokens=engine.ubatch, max_memory_percent=0.9
        )
        cache = sized_cache(layers, config, length, model.device, None, (count, length))
        self.names, self.steps = list(map(str, range(count))), Steps(model, cache)
        for name in self.names:
            if not cache.can_store_request_tokens(RequestState(name, []), length):
                raise ValueError(
                    f"the KV cache of {count:,} sequences of {length:,} tokens does not fit in the "
                    f"memory of {model.device}"
                )

    def _passes(self, past: int, tokens: int) -> list[tuple[torch.Tensor, list]]:
        """They give each sequence so many random tokens, and the logits of its last."""
        from torchqkern.hf._batching.steps import Part

        passes, size, total = [], self.engine.ubatch, tokens * len(self.names)
        for first in range(0, total, size):
            end, parts = min(first + size, total), []
            for index in range(first // tokens, -(-end // tokens)):
                start, stop = max(first - index * tokens, 0), min(end - index * tokens, tokens)
                parts.append(Part(self.names[index], past + start, stop - start, stop == tokens))
            passes.append((torch.randint(self.engine.vocabulary, (end - first,)), parts))
        return passes

    def seconds(self, past: int, n_prompt: int, n_gen: int) -> float:
        """From position `past`. As in llama-batched-bench, each pass is waited for."""
        passes, device = self._passes(past, n_prompt), self.engine.model.device
        for position in range(past + n_prompt, past + n_prompt + n_gen):
            passes += self._passes(position, 1)
        _devices.wait(device)
        start = time.perf_counter()
        for ids, parts in passes:
            self.steps(ids.to(device, non_blocking=True), parts)
            _devices.wait(device)
        return time.perf_counter() - start
