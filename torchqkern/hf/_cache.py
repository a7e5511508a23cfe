"""QuantCache: a transformers Cache whose attention layers keep their rows in KV formats."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from torchqkern._formats import kv_name
from torchqkern._kv.checks import cache_device, check_floats, integer, is_capturing
from torchqkern._kv.contiguous import Contiguous
from torchqkern._kv.encoding import Rotate, encodings, rotated
from torchqkern._kv.step import DecodeStep
from torchqkern.hf import _long_rope
from torchqkern.hf._states import States


class Planned(NamedTuple):
    """What attention gets for its keys in a recorded step, whose length no tensor's shape says."""

    step: DecodeStep
    rows: Contiguous
    key: Tensor  # the new ones, which are still to be written


class QuantLayer(CacheLayerMixin):
    """Makes its rows at the first update, which tells the sizes and the device."""

    is_croppable = True

    def __init__(  # the base would assign keys and values
        self, formats: tuple[str, str], rotate: Rotate, window: int | None
    ) -> None:
        self._formats, self._rotate, self.reserved = formats, rotate, 0
        self.rows: Contiguous | None = None
        self.step: DecodeStep | None = None  # while one is being recorded
        self.sliding_window = None if window is None else integer(window, "sliding_window", 1)
        self.is_sliding = window is not None
        self.is_initialized = False
        # While this is set, as in assisted decoding, a window keeps all since the last crop.
        self.record_past = False
        self._cropped_to = 0

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return None if self.rows is None else self.rows.views(self.rows.held)[0]

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return None if self.rows is None else self.rows.views(self.rows.held)[1]

    @property
    def undo_to(self) -> int:
        """The shortest length that a crop must still be able to go back to."""
        return self._cropped_to if self.record_past else self.get_seq_length()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        check_floats(key_states, "key", key_states)
        batch, heads, _, head_dim = key_states.shape
        pair = encodings(head_dim, value_states.shape[-1], *self._formats, self._rotate)
        device = cache_device(key_states.device)
        self.rows = Contiguous(pair, batch, heads, self.sliding_window, self.reserved, device)
        self.dtype, self.device, self.is_initialized = key_states.dtype, device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tensor]:
        if self.rows is None:
            self.lazy_initialization(key_states, value_states)
        rows = self.rows
        assert rows is not None
        if self.step is not None:
            return Planned(self.step, rows, key_states), value_states
        length = rows.length
        rows.append(key_states, value_states, self.undo_to)
        return rows.views(rows.seen_before(length) + rows.length - length)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys the next update gives, and the position of the first."""
        length = self.get_seq_length()
        seen = 0 if self.rows is None else self.rows.seen_before(length)
        return seen + query_length, length - seen

    def get_seq_length(self) -> int:
        return 0 if self.rows is None else self.rows.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        if not self.record_past:
            self.record_past, self._cropped_to = True, self.get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, got {tokens_to_remove}"
            )
        if self.rows is not None:
            self.rows.crop(max(self.rows.length + int(tokens_to_remove), 0))
            self._cropped_to = self.rows.length

    def reset(self) -> None:
        self.rows, self.is_initialized, self._cropped_to = None, False, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.rows is not None:
            self.rows.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(self._sequences().repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.rows is not None:
            self.rows.reorder(self._sequences()[torch.as_tensor(indices, device="cpu")])

    def offload(self) -> None:
        """The cache never leaves its device."""

    def prefetch(self) -> None:
        """The cache never leaves its device."""

    def _sequences(self) -> Tensor:
        return torch.arange(0 if self.rows is None else self.rows.pool.blocks, device="cpu")


def _formats(
    key_format: str | int | None, value_format: str | int | None, cache_8bit: bool, cache_4bit: bool
) -> tuple[str, str]:
    if sum(map(bool, [cache_8bit, cache_4bit, (key_format, value_format) != (None, None)])) > 1:
        raise ValueError(
            "give only one of cache_8bit, cache_4bit, and key_format with value_format"
        )
    default = "q4_0" if cache_4bit else "q8_0"
    return (
        kv_name(default if key_format is None else key_format, "key_format"),
        kv_name(default if value_format is None else value_format, "value_format"),
    )


class QuantCache(Cache):
    """A cache in KV formats, for a model loaded with attn_implementation="torchqkern".

    A format is a name or a GGML type number, and q8_0 unless given. `cache_8bit` and `cache_4bit`
    stand for q8_0 and q4_0. `rotate` is KVCache's.
    """

    max_cache_len = -1  # no limit; peft's prefix tuning asks all but a DynamicCache

    def __init__(
        self,
        config: PreTrainedConfig,
        key_format: str | int | None = None,
        value_format: str | int | None = None,
        *,
        cache_8bit: bool = False,
        cache_4bit: bool = False,
        rotate: Rotate = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's config, got {type(config).__name__}")
        formats = _formats(key_format, value_format, cache_8bit, cache_4bit)
        rotated(rotate, *formats)
        self.key_format, self.value_format, self.rotate = *formats, rotate

        # transformers knows which layers slide, and which hold a recurrent state or nothing.
        layers: list[Any] = DynamicCache(config=config).layers
        for i, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                layers[i] = QuantLayer(formats, rotate, getattr(layer, "sliding_window", None))
            elif isinstance(layer, CacheLayerMixin):
                raise NotImplementedError(
                    f"QuantCache cannot stand in for the {type(layer).__name__} of layer {i}; use "
                    "this model's default cache"
                )
        super().__init__(layers=layers)
        self.quant_layers = [layer for layer in layers if isinstance(layer, QuantLayer)]
        self.states = States(layers)
        self.position: Tensor | None = None  # on the device, while a step is recorded
        self.replay: Any = None  # while decode steps go through a graph; see _replay.py
        # Set by an owner that runs one model on it, in one way, and lets nothing change that model.
        self.is_private = False
        self.twin: Any = None  # of that model, for steps on the CPU; see decoder/twin.py
        self.batch: Any = None  # of a cache for many requests: what runs the decoder's step
        self.rope = _long_rope.Guard.of(config)

    @property
    def nbytes(self) -> int:
        """The bytes allocated for keys and values."""
        return sum(layer.rows.pool.nbytes for layer in self.quant_layers if layer.rows is not None)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self.position is not None:
            return self.position
        if self.rope is not None and not is_compiling():
            # `generate` asks this first, and has no other way to hand a cache its model.
            _long_rope.follow(sys._getframe(1).f_locals.get("self"))
        return self._length(layer_idx)

    def _length(self, layer_idx: int) -> Any:
        """A recurrent layer counts on the device, and attention on the host."""
        if (
            self.quant_layers
            and layer_idx < len(self.layers)
            and self.layers[layer_idx] in self.states.layers
        ):
            return self.quant_layers[0].get_seq_length()
        return super().get_seq_length(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """A recorded step's mask is that of a first token: all that it says is the window."""
        return 0 if self.position is not None else self._length(layer_idx)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Each forward pass asks this before its layers run."""
        if self.position is not None:
            return query_length, 0
        if not is_compiling():
            self.check_whole(may_wait=query_length > 1)
            if self.rope is not None:
                self.rope.check(self, self._length(layer_idx), query_length)
        return super().get_mask_sizes(query_length, layer_idx)

    def reorder_cache(self, beam_idx: Tensor) -> None:  # type: ignore[override]
        rows = [layer.rows for layer in self.quant_layers]
        if self.replay is None or any(r is None or r.pool.blocks != len(beam_idx) for r in rows):
            return super().reorder_cache(beam_idx)  # type: ignore[arg-type]
        for each in rows:
            each.shuffle(beam_idx)  # type: ignore[union-attr]
        self.states.shuffle(beam_idx)

    def check_whole(self, may_wait: bool) -> None:
        if not self.quant_layers:
            return
        first, last = (self.quant_layers[i].get_seq_length() for i in (0, -1))
        if first > last:
            raise RuntimeError(
                f"this cache holds {first} positions in its first layer and {last} in its last: a "
                "call was interrupted. Call its reset(), and give the model the whole sequence"
            )
        if self.states and not is_capturing() and self.states.are_past(last, may_wait):
            raise RuntimeError(
                f"this cache's recurrent state is past the {last} positions of its keys: a call "
                "was interrupted. Call its reset(), and give the model the whole sequence"
            )

    def __repr__(self) -> str:
        return (
            f"QuantCache(key_format={self.key_format!r}, value_format={self.value_format!r}, "
            f"rotate={self.rotate!r}, layers={len(self.layers)})"
        )
