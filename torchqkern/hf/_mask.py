"""The mask function of attn_implementation="torchqkern".

Some models compute with their mask before, or instead of, calling the attention function, and all
of them can do so with the additive mask of eager attention. So that is what the mask is to a model.
The attention function reads its `pattern` instead, and then it is never built.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from torchqkern._kv.checks import is_capturing, refuse_capture
from torchqkern.reference.attention import first_position, hidden_keys


class Pattern(NamedTuple):
    """A mask in the kernel's terms."""

    visible: Tensor | None  # bool: (batch, 1, 1, keys) for padding, or (batch, 1, queries, keys)
    causal: str = "none"
    window: int | None = None

    def additive(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        zeros = torch.zeros(shape, dtype=dtype, device=device)
        position = first_position(self.causal, shape[2], shape[3])
        hidden = hidden_keys(zeros, self.visible, position, self.window or 0)
        return zeros.masked_fill_(hidden, torch.finfo(dtype).min)


class _LazyMask(Tensor):
    """Becomes the additive mask at the first op, and gives up its pattern, as the op may write."""

    pattern: Pattern | None
    _dense: Tensor

    @staticmethod
    def __new__(cls: type[_LazyMask], shape: tuple[int, ...], **options: Any) -> _LazyMask:
        self = Tensor._make_wrapper_subclass(cls, shape, **options)
        torch._C._set_throw_on_mutable_data_ptr(self)
        return self

    def dense(self) -> Tensor:
        if self.pattern is not None:
            self._dense = self.pattern.additive(self.shape, self.dtype, self.device)
            self.pattern = None
        return self._dense

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(_LazyMask, _LazyMask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def pattern_of(mask: Tensor) -> Pattern:
    pattern = getattr(mask, "pattern", None)
    if pattern is not None:
        return pattern
    return Pattern(mask.dense() if isinstance(mask, _LazyMask) else mask)


def _is_worth_a_look(padding: Tensor, q_length: int) -> bool:
    """On a GPU, looking waits for the device. That pays for many queries, but not in a graph."""
    if type(padding) is not Tensor or padding.is_meta or is_compiling():
        return False
    return padding.is_cpu or (q_length > 1 and not is_capturing())


def _padding(
    attention_mask: Tensor | None, q_length: int, kv_length: int, kv_offset: int
) -> Tensor | None:
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None:
        return None
    padding = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()
    return None if _is_worth_a_look(padding, q_length) and padding.all() else padding


def _is_sliding(options: dict[str, Any], length: int) -> bool:
    """A first chunk is a window too. So is a recorded step's, whose plan hides the chunks before.

    transformers allows the skip only if nothing is laid over a window or a chunk.
    """
    size, config = options.get("local_size"), options.get("config")
    if size is None or not options.get("allow_is_causal_skip", False):
        return False
    is_window = size == getattr(config, "sliding_window", None)
    is_chunk = size == getattr(config, "attention_chunk_size", None)
    return is_window != is_chunk and (is_window or length <= size)


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """Causal masks, windows and padding take linear memory; any other mask is a matrix of bools."""
    is_causal = mask_function is masking_utils.causal_mask_function
    is_local = options.get("local_size") is not None  # a static cache counts those on the host
    if not isinstance(q_offset, Tensor) and (q_offset or (is_local and kv_length != q_length)):
        refuse_capture("this model's cache")
    # Not so in a static cache, which has empty rows after the queries.
    are_newest = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    if are_newest and (is_causal or _is_sliding(options, kv_offset + kv_length)):
        window = None if is_causal else options["local_size"]
        pattern = Pattern(
            _padding(attention_mask, q_length, kv_length, kv_offset), "lower_right", window
        )
    elif mask_function is masking_utils.bidirectional_mask_function:
        pattern = Pattern(_padding(attention_mask, q_length, kv_length, kv_offset))
        if pattern.visible is None and options.get("allow_is_bidirectional_skip"):
            return None
    else:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sizes: tuple[int, int, int, Any, int] = batch_size, q_length, kv_length, q_offset, kv_offset
        pattern = Pattern(
            masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, device=device, **options)
        )
    shape = batch_size, 1, q_length, kv_length
    mask: Any
    if is_compiling():  # where a tensor that nothing reads is never built
        mask = pattern.additive(shape, dtype, device)
    else:
        mask = _LazyMask(shape, dtype=dtype, device=device)
    mask.pattern = pattern
    return mask
