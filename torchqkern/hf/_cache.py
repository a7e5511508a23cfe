"""QuantCache: a transformers Cache whose attention layers each hold a KVCache."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from torchqkern._formats import kv_name
from torchqkern._kv.cache import KVCache
from torchqkern._kv.encoding import check_floats, rotated

# The 4- and 5-bit formats that lose less when rotated; docs/attention.md has the measurements.
_ROTATED_KEYS = ("q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl")
_ROTATED_VALUES = ("q4_0", "q4_1", "q5_0", "q5_1")


class QuantLayer(CacheLayerMixin):
    """Makes its KVCache at the first update, which tells the sizes and the device."""

    is_croppable = True

    def __init__(self, **options: Any) -> None:  # the base would assign keys and values
        self._options = options
        self.cache: KVCache | None = None
        self.sliding_window: int | None = options["window"]
        self.is_sliding = self.sliding_window is not None
        self.is_initialized = False
        # While this is set, as in assisted decoding, a window keeps all since the last crop.
        self.record_past = False
        self._cropped_to = 0

    @property
    def keys(self) -> Tensor | None:  # type: ignore[override]
        return None if self.cache is None else self.cache.keys

    @property
    def values(self) -> Tensor | None:  # type: ignore[override]
        return None if self.cache is None else self.cache.values

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        check_floats(key_states, "key", key_states)
        batch, heads, _, head_dim = key_states.shape
        options: dict[str, Any] = {"value_dim": value_states.shape[-1], "device": key_states.device}
        self.cache = KVCache(batch, heads, head_dim, **options, **self._options)
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.cache is None:
            self.lazy_initialization(key_states, value_states)
        cache = self.cache
        assert cache is not None
        length = cache._length
        cache._append(key_states, value_states, self._cropped_to if self.record_past else length)
        return cache._views(cache._seen_before(length) + cache._length - length)

    def update_and_attend(
        self, kernel: Any, query: Tensor, key: Tensor, value: Tensor, options: tuple[Any, ...]
    ) -> Tensor:
        """`update`, then attention, in one call of optimize_'s `kernel`. The cache must exist."""
        cache: Any = self.cache
        undo_to = self._cropped_to if self.record_past else cache._length
        return cache._append_and_attend(kernel, query, key, value, undo_to, options)

    def reserve(self, positions: int) -> None:
        """Before the first update: the room that the cache starts with."""
        self._options["capacity"] = positions

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys the next update gives, and the position of the first."""
        length = self.get_seq_length()
        seen = 0 if self.cache is None else self.cache._seen_before(length)
        return seen + query_length, length - seen

    def get_seq_length(self) -> int:
        return 0 if self.cache is None else self.cache._length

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
        if self.cache is not None:
            self._cropped_to = max(len(self.cache) + int(tokens_to_remove), 0)
            self.cache.crop(self._cropped_to)

    def reset(self) -> None:
        self.cache, self.is_initialized, self._cropped_to = None, False, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.cache is not None:
            self.cache.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.cache is not None:
            self.cache.reorder(self._sequences().repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.cache is not None:
            self.cache.reorder(self._sequences()[torch.as_tensor(indices, device="cpu")])

    def offload(self) -> None:
        """The cache never leaves its device."""

    def prefetch(self) -> None:
        """The cache never leaves its device."""

    def _sequences(self) -> Tensor:
        assert self.cache is not None
        return torch.arange(len(self.cache._buffers[0]), device="cpu")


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
    stand for q8_0 and q4_0. `rotate` is KVCache's; None turns it on where it lowers the error.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        key_format: str | int | None = None,
        value_format: str | int | None = None,
        *,
        cache_8bit: bool = False,
        cache_4bit: bool = False,
        rotate: bool | str | None = None,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's config, got {type(config).__name__}")
        formats = _formats(key_format, value_format, cache_8bit, cache_4bit)
        if rotate is None:
            keys, values = formats[0] in _ROTATED_KEYS, formats[1] in _ROTATED_VALUES
            rotate = keys if keys == values else "keys" if keys else "values"
        rotated(rotate, *formats)
        self.key_format, self.value_format, self.rotate = *formats, rotate

        # transformers knows which layers slide, and which hold a recurrent state or nothing.
        layers: list[Any] = DynamicCache(config=config).layers
        for i, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                layers[i] = QuantLayer(
                    key_format=self.key_format,
                    value_format=self.value_format,
                    rotate=rotate,
                    window=getattr(layer, "sliding_window", None),
                )
            elif isinstance(layer, CacheLayerMixin):
                raise NotImplementedError(
                    f"QuantCache cannot stand in for the {type(layer).__name__} of layer {i}; use "
                    "this model's default cache"
                )
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """The bytes allocated for keys and values."""
        caches = [layer.cache for layer in self.layers if isinstance(layer, QuantLayer)]
        return sum(cache.nbytes for cache in caches if cache is not None)

    def __repr__(self) -> str:
        return (
            f"QuantCache(key_format={self.key_format!r}, value_format={self.value_format!r}, "
            f"rotate={self.rotate!r}, layers={len(self.layers)})"
        )
