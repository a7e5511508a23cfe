"""One forward pass over the new tokens of many requests, and the graphs that replay it.

The model sees a batch of single tokens, (tokens, 1), and a QuantCache in the state that it has in a
recorded decode step. So every layer that can run such a step runs this one, fused or not.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchqkern._backends.cuda.graphs import NotRecordable, Run
from torchqkern._kv.batch import BatchStep, positions_of, upload
from torchqkern.hf import _replay
from torchqkern.hf._batching.cache import BatchCache
from torchqkern.hf._cache import QuantCache
from torchqkern.hf._snapshot import Snapshot, obstacle

_LARGEST_GRAPH = 256  # sequences; each power of two up to this has one
_LEAST_REACH = 4096  # positions, of a graph's tables; it doubles as requests grow


class Part(NamedTuple):
    """A request's share of a step."""

    request_id: str
    past: int
    tokens: int
    wants_logits: bool  # of its last token


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _Buffers:
    """All that a step reads on the device, and any graph that reads it."""

    def __init__(self, cache: BatchCache, tokens: int, sequences: int, reach: int) -> None:
        device, self.kinds = cache.device, list(cache.cache_allocators.values())
        size = self.kinds[0].tokens_per_page
        self.ids, self.positions = torch.zeros(2, tokens, 1, dtype=torch.int64, device=device)
        self.steps = [
            BatchStep(tokens, sequences, -(-reach // size), size, device) for _ in self.kinds
        ]
        self.replay: Run | None = None

    def plan(self, ids: Tensor, parts: Sequence[Part]) -> None:
        names, pasts, counts, _ = zip(*parts, strict=True)
        sizes = np.array(pasts), np.array(counts)
        self.ids[: len(ids), 0] = ids
        positions = np.zeros((len(self.ids), 1), np.int64)
        positions[: len(ids), 0] = positions_of(*sizes)
        upload(positions, self.positions)
        for kind, step in zip(self.kinds, self.steps, strict=True):
            step.plan([kind.block_table[name] for name in names], *sizes)


class Steps:
    """Runs a model on the blocks that `cache` has given to the requests."""

    def __init__(self, model: Any, cache: BatchCache, use_graphs: bool = True) -> None:
        self.model, self.cache, self.decoder = model, cache, model.get_decoder()
        if not _replay.DecoderForward.install(self.decoder):
            raise NotImplementedError(
                "this model cannot be batched, since another library has wrapped its forward"
            )
        self._face = QuantCache(model.config)
        self._record = _replay.recorder_for(model.device) if use_graphs else None
        self._graphs: dict[int, _Buffers] = {}
        self._assumed: tuple[int, int] | None = None  # by them: a reach, and the cache's address
        self._snapshot: Snapshot | None = None
        self._has_obstacle = False

    @torch.inference_mode()
    def __call__(self, ids: Tensor, parts: Sequence[Part]) -> Tensor:
        """ids: (tokens,) on the device. Gives logits, (parts that want them, vocabulary)."""
        face = self._face
        face.batch = partial(self._last_states, ids, parts)
        try:
            return self.model(input_ids=ids[:, None], cache=face, use_cache=True).logits[:, 0]  # type: ignore[no-any-return]
        finally:
            face.batch = None

    def _last_states(self, ids: Tensor, parts: Sequence[Part], forward: Callable[..., Any]) -> Any:
        """What the decoder gives the model's head: the tokens alone whose logits are wanted."""
        reach = max(part.past + part.tokens for part in parts)
        is_decode = len(ids) == len(parts) <= _LARGEST_GRAPH
        result = self._replayed(forward, ids, parts, reach) if is_decode and self._record else None
        if result is None:
            buffers = _Buffers(self.cache, len(ids), len(parts), reach)
            buffers.plan(ids, parts)
            result = self._run(forward, buffers)
        kind, hidden = result
        ends = np.cumsum([part.tokens for part in parts])[[part.wants_logits for part in parts]]
        if len(ends) == len(ids):
            return kind(last_hidden_state=hidden[: len(ids)])
        rows = torch.empty(len(ends), dtype=torch.int64, device=hidden.device)
        upload(ends - 1, rows)
        return kind(last_hidden_state=hidden.index_select(0, rows))

    def _run(self, forward: Callable[..., Any], buffers: _Buffers) -> tuple[type, Tensor]:
        face, layers = self._face, self._face.layers
        for kind, step in zip(buffers.kinds, buffers.steps, strict=True):
            for index, rows in kind.rows.items():
                rows.expect(len(buffers.ids))
                vars(layers[index]).update(rows=rows, step=step)
        face.position = buffers.positions[0, 0]
        output = forward(buffers.ids, position_ids=buffers.positions, cache=face, use_cache=True)
        return type(output), output.last_hidden_state

    def _replayed(
        self, forward: Callable[..., Any], ids: Tensor, parts: Sequence[Part], reach: int
    ) -> Any:
        """A decode step's result from a graph, or None if the model can have none."""
        reach = max(_power_of_two(reach), _LEAST_REACH, self._assumed[0] if self._assumed else 0)
        assumed = reach, self.cache.cache_tensor.data_ptr()
        if assumed != self._assumed:
            self._graphs, self._assumed = {}, assumed
        size, snapshot = _power_of_two(len(parts)), self._snapshot
        if (buffers := self._graphs.get(size)) is not None:
            assert buffers.replay is not None and snapshot is not None
            buffers.plan(ids, parts)
            result = buffers.replay()  # the GPU works while the model is compared
            if snapshot.is_current():
                return result
        if snapshot is None or not snapshot.is_current():  # the step below rewrites its rows
            self._graphs, self._has_obstacle = {}, False
        if self._has_obstacle:
            return None

        assert self._record is not None
        reason, result = obstacle(self.decoder), None
        if reason is None:
            buffers = _Buffers(self.cache, size, size, reach)
            buffers.plan(ids, parts)
            try:
                result, buffers.replay = self._record(partial(self._run, forward, buffers))
                self._graphs[size] = buffers
            except NotRecordable as error:
                reason, result = str(error), error.result
        self._snapshot, self._has_obstacle = Snapshot(self.decoder), reason is not None
        if reason is not None:
            warnings.warn(
                f"this model decodes without a CUDA graph, and so more slowly: {reason}",
                stacklevel=1,
            )
        return result
