"""A model's decode step over a QuantCache, recorded once as a CUDA graph and replayed."""

import warnings
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import DummyLayer

from torchqkern._backends.cuda import graphs
from torchqkern._backends.cuda.graphs import NotRecordable, Run
from torchqkern._kv.checks import is_capturing
from torchqkern._kv.step import DecodeStep, decode_steps
from torchqkern.hf._attention import NAME
from torchqkern.hf._cache import QuantCache
from torchqkern.hf._snapshot import Snapshot, obstacle, records_layers
from torchqkern.hf.decoder import twin
from torchqkern.hf.decoder.shortcut import asks_for_no_more
from torchqkern.nn._override import Override


def recorder_for(device: torch.device) -> Callable[[Run], tuple[Any, Run]] | None:
    return partial(graphs.record, device=device) if device.type == "cuda" else None


def _in_the_newest_chunk(mask: Tensor, size: int) -> Tensor:
    """mask: (batch, positions), up to the new one. Chunks begin where padding on the left ends."""
    places = torch.arange(mask.shape[1], device=mask.device)
    padding = (mask.cumsum(1) == 0).sum(1, keepdim=True)
    return mask.bool() & (places >= places[-1] - (places[-1] - padding) % size)


class _Recording:
    """One graph, with the buffers that it reads. It serves for as long as it `fits`."""

    def __init__(
        self, cache: QuantCache, device: torch.device, is_padded: bool, until: int, chunk: Any
    ) -> None:
        self.rows: list[Any] = [layer.rows for layer in cache.quant_layers]
        self.is_padded, undo_to = is_padded, cache.quant_layers[0].undo_to
        # A cache keeps a chunk as a window, and the step's mask then hides the rest of that.
        chunked = [rows for rows in self.rows if chunk is not None and rows.window == chunk]
        others = [rows for rows in self.rows if rows not in chunked]
        self.chunk, self.chunked = chunk, decode_steps(chunked, True, undo_to, until)
        self.steps: list[DecodeStep] = decode_steps(others, is_padded, undo_to, until)
        self.steps += self.chunked
        self.length = torch.empty((), dtype=torch.int64, device=device)
        shape = 2, self.rows[0].pool.blocks, 1
        self.tokens, self.positions = torch.empty(shape, dtype=torch.int64, device=device)
        self.states = cache.states.tensors()
        self.replay: Run | None = None

    def fits(self, cache: QuantCache, is_padded: bool) -> bool:
        undo_to = cache.quant_layers[0].undo_to
        return (
            is_padded == self.is_padded
            and self.tokens.is_inference() == torch.is_inference_mode_enabled()
            and [layer.rows for layer in cache.quant_layers] == self.rows
            and all(step.fits(undo_to) for step in self.steps)
            and cache.states.obstacle() is None
            and all(map(is_, cache.states.tensors(), self.states))
        )

    def plan(self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None) -> None:
        self.tokens.copy_(tokens)
        self.length.fill_(length := self.rows[0].length)
        if positions is None:
            self.positions.fill_(length)
        else:
            self.positions.copy_(positions)
        if mask is not None and (missing := length + 1 - mask.shape[1]) > 0:
            mask = F.pad(mask, (0, missing))  # as transformers takes a short one
        in_chunk = None
        if self.chunked:
            seen = tokens.new_ones(1, length + 1) if mask is None else mask[:, : length + 1]
            in_chunk = _in_the_newest_chunk(seen, self.chunk)
        for step in self.steps:
            step.plan(in_chunk if step in self.chunked else mask)

    def run(self, forward: Callable[..., Any], cache: QuantCache) -> Any:
        step_of = {id(rows): step for step in self.steps for rows in step.layers}
        try:
            cache.position = self.length
            for layer in cache.quant_layers:
                layer.step = step_of[id(layer.rows)]
            output = forward(self.tokens, position_ids=self.positions, cache=cache, use_cache=True)
        finally:
            cache.position = None
            for layer in cache.quant_layers:
                layer.step = None
        return type(output), output.last_hidden_state  # and not the cache, which holds this


class Replay:
    """Kept in a cache, it has single tokens go through a graph of the model's decoder.

    The step is recorded again whenever the model has changed, or the cache has moved, as it does to
    grow. `until` is the length at which the sequences will end, if that is known.
    """

    def __init__(self, until: int = 0) -> None:
        self.until = until
        self._recording: _Recording | None = None
        self._snapshot: Snapshot | None = None  # with no recording, of a model that cannot have one

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.until,)

    def step(
        self,
        forward: "DecoderForward",
        cache: QuantCache,
        tokens: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
    ) -> Any:
        """The decoder's output, or None if it must take this step itself."""
        cache.get_mask_sizes(1, 0)  # which checks that the cache can go on
        recording, snapshot, result = self._recording, self._snapshot, None
        if cache.states and snapshot is not None and not snapshot.is_current():
            recording = snapshot = None  # a stale step would spoil the states for good
        if recording is not None and recording.fits(cache, mask is not None):
            assert recording.replay is not None and snapshot is not None
            recording.plan(tokens, mask, positions)
            result = recording.replay()
            if not (cache.states or snapshot.is_current()):  # the step below rewrites its rows
                result = None
        elif recording is None and snapshot is not None and snapshot.is_current():
            return None
        if result is None:
            del recording, snapshot  # so that the next graph can have this one's memory
            recording, result = self._record(forward, cache, tokens, mask, positions)
        if recording is None:
            return None
        undo_to = cache.quant_layers[0].undo_to
        for step in recording.steps:
            step.advance(undo_to)
        kind, hidden = result
        return kind(last_hidden_state=hidden.clone(), cache=cache)

    def _record(
        self, forward: "DecoderForward", cache: QuantCache, tokens: Tensor, *rest: Tensor | None
    ) -> tuple[_Recording | None, Any]:
        model, recording, result = forward.owner(), None, None
        self._recording = self._snapshot = None
        record = recorder_for(tokens.device)
        assert record is not None
        is_whole = all(layer.rows is not None for layer in cache.quant_layers)
        reason = obstacle(model) if is_whole else "it leaves a layer of the cache unused"
        if (reason := reason or cache.states.obstacle()) is None:
            chunk = getattr(model.config, "attention_chunk_size", None)
            recording = _Recording(cache, tokens.device, rest[0] is not None, self.until, chunk)
            recording.plan(tokens, *rest)
            states = [(state, state.clone()) for state in recording.states]
            try:
                result, recording.replay = record(partial(recording.run, forward.original, cache))
            except NotRecordable as error:
                reason, result = str(error), error.result
            except NotImplementedError as error:
                reason, recording = str(error), None
            if states:  # however often or far the step has run, they must move once
                for state, before in states:
                    state.copy_(before)
                if recording is None or recording.replay is None:
                    recording = None
                else:
                    result = recording.replay()
        self._snapshot = Snapshot(model)
        if reason is None:
            self._recording = recording
        else:
            warnings.warn(
                f"this model decodes without a CUDA graph, and so more slowly: {reason}",
                stacklevel=1,
            )
        return recording, result


class DecoderForward(Override):
    """The `forward` of a model's stack of layers. It hands a decode step to a Replay or a twin."""

    name = "forward"

    def _is_a_step(self, cache: QuantCache, options: dict[str, Any]) -> bool:
        """Whether the call asks for nothing that a graph does not give."""
        tokens, config, rows = (
            options.get("input_ids"),
            self.owner().config,
            cache.quant_layers[0].rows,
        )
        if tokens is None or rows is None or not rows.length or recorder_for(tokens.device) is None:
            return False
        per_token = options.get("attention_mask"), options.get("position_ids")
        return (
            tokens.shape == (rows.pool.blocks, 1)
            and all(x is None or (isinstance(x, Tensor) and x.dim() == 2) for x in per_token)
            and asks_for_no_more(options)
            and not records_layers(config, options)
            and config._attn_implementation == NAME
            and not (torch.is_grad_enabled() or torch.is_autocast_enabled(tokens.device.type))
            and not is_capturing()
        )

    def __call__(self, *args: Any, **options: Any) -> Any:
        cache: Any = options.get("cache")
        if type(cache) is QuantCache and cache.batch is not None:
            return cache.batch(self.original)
        is_ours = not is_compiling() and type(cache) is QuantCache and not args
        if is_ours and cache.replay is not None and self._is_a_step(cache, options):
            inputs = (options.get(key) for key in ("input_ids", "attention_mask", "position_ids"))
            if (output := cache.replay.step(self, cache, *inputs)) is not None:
                return output
        if is_ours and twin.takes(self.owner(), options):
            return twin.forward(self.owner(), cache, options)
        return self.original(*args, **options)


def decoder_of(model: Any) -> Any:
    """Its stack of layers. For Llama 4, transformers' get_decoder gives the whole model."""
    decoder = model.get_decoder()
    return getattr(model, "model", model) if decoder is model else decoder


def arm(cache: Any, device: torch.device, until: int = 0) -> bool:
    """Has the cache's decode steps replayed, on a device that has graphs. Tells whether it did."""
    if type(cache) is not QuantCache or not cache.quant_layers or recorder_for(device) is None:
        return False
    empty = sum(type(layer) is DummyLayer for layer in cache.layers)  # they take another's keys
    if len(cache.quant_layers) + len(cache.states) + empty != len(cache.layers):
        return False
    if cache.states:
        cache.check_whole(may_wait=True)  # which no single step does
    cache.replay = cache.replay or Replay()
    cache.replay.until = until
    return True
