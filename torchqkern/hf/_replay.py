"""A model's decode step over a QuantCache, recorded once and replayed for each token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchqkern._kv.step import DecodeStep, decode_steps
from torchqkern.hf._attention import NAME
from torchqkern.hf._cache import QuantCache

Run = Callable[[], Tensor]
# Takes a function that has just been run, and gives one that does its kernels again.
Recorder = Callable[[Run], Run]


def cuda_graph(run: Run) -> Run:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


class Replay:
    """Appends one token to each sequence of a cache that holds their prompts.

    `attention_mask` is that of the prompts, if any has padding. The step is recorded again whenever
    the cache has moved, as it does to grow. The model must stay as it is.
    """

    _tokens: Tensor
    _length: Tensor
    _replay: Run | None

    def __init__(
        self,
        model: Any,
        cache: QuantCache,
        attention_mask: Tensor | None = None,
        record: Recorder = cuda_graph,
    ) -> None:
        if model.config._attn_implementation != NAME:
            raise ValueError(f'a recorded step needs attn_implementation="{NAME}"')
        if len(cache.quant_layers) != len(cache.layers):
            raise NotImplementedError("a recorded step needs attention in every layer")
        self._model, self._cache, self._record = model, cache, record
        self._prompt_mask = None if attention_mask is None else attention_mask.bool()
        self._steps: list[DecodeStep] = []

    @torch.no_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        """tokens: (batch, 1). The logits (batch, 1, vocabulary) are good until the next call."""
        cache = self._cache
        length, undo_to = cache.get_seq_length(), cache.quant_layers[0].undo_to
        cache.get_mask_sizes(1, 0)  # which checks that the cache can go on
        if length == 0:
            raise ValueError("a recorded step needs a cache that holds a prompt")
        is_new = not self._fits(undo_to)
        if is_new:
            self._allocate(tokens, length, undo_to)
        if tokens.shape != self._tokens.shape:
            raise ValueError(
                f"tokens must have shape {tuple(self._tokens.shape)}, got {tuple(tokens.shape)}"
            )
        self._tokens.copy_(tokens)
        self._length.fill_(length)
        for step in self._steps:
            step.plan()
        if is_new or self._replay is None:
            logits = self._run()  # and whatever is set up at first use stays out of the graph
            self._replay = self._record(self._run)
        else:
            logits = self._replay()
        for step in self._steps:
            step.advance(undo_to)
        return logits

    def _fits(self, undo_to: int) -> bool:
        rows = [layer.rows for layer in self._cache.quant_layers]
        return (
            bool(self._steps) and rows == self._rows and all(s.fits(undo_to) for s in self._steps)
        )

    def _allocate(self, tokens: Tensor, length: int, undo_to: int) -> None:
        self._replay = None
        self._rows: list[Any] = [layer.rows for layer in self._cache.quant_layers]
        batch, device = self._rows[0].pool.blocks, self._model.device
        self._tokens = torch.empty(batch, 1, dtype=torch.int64, device=device)
        self._length = torch.empty((), dtype=torch.int64, device=device)
        self._padding = torch.zeros_like(self._tokens)
        visible = self._prompt_mask
        if visible is not None:
            visible = torch.nn.functional.pad(visible, (0, length - visible.shape[1]), value=True)
            self._padding.copy_((~visible).sum(1, keepdim=True))
        self._steps = decode_steps(self._rows, visible, undo_to)

    def _run(self) -> Tensor:
        cache, step_of = self._cache, {id(r): step for step in self._steps for r in step.layers}
        try:
            cache.position = self._length
            for layer in cache.quant_layers:
                layer.step = step_of[id(layer.rows)]
            positions = self._length - self._padding
            output = self._model(self._tokens, position_ids=positions, cache=cache, use_cache=True)
            return output.logits  # type: ignore[no-any-return]
        finally:
            cache.position = None
            for layer in cache.quant_layers:
                layer.step = None
