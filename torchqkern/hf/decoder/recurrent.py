"""A Gated DeltaNet or a short convolution, between its projections: one op or two.

The states stay where transformers keeps them, so its own module can go on from any call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from torchqkern._architectures.layer import DeltaRule, Recurrence
from torchqkern._ops.layer import MAX_STATE_SIDE, MAX_TAPS, causal_conv, gated_delta
from torchqkern.hf.decoder.layer import FusedLayer
from torchqkern.hf.decoder.reader import NotFused
from torchqkern.reference.recurrent import conv_input

_PACKING = ("cu_seq_lens_q", "seq_idx")  # several sequences in one row
_SILU = ("silu", "swish")


class Recurrent:
    def __init__(self, layer: FusedLayer, kind: Recurrence) -> None:
        read, module = layer.read, layer.mixer
        if not layer.is_own(module):
            raise NotFused(f"it is a {type(module).__name__}")
        conv = read(module, kind.convolution)
        if type(conv) is not nn.Conv1d:
            raise NotFused(f"its {kind.convolution} is a {type(conv).__name__}")
        if read.hooks(module) or read.hooks(conv):
            raise NotFused(f"it or its {kind.convolution} has a hook")
        if (activation := read(module, kind.activation)) not in (None, *_SILU):
            raise NotFused(f"its activation is {activation}")
        weight = read.plain(conv, "weight")
        bias = None if read(conv, "bias") is None else read.plain(conv, "bias")
        if weight.dtype != layer.dtype:
            raise NotFused(f"its {kind.convolution} is not in {layer.dtype}")
        self.channels, _, self.taps = weight.shape
        if self.taps > MAX_TAPS:
            raise NotFused(f"its {kind.convolution} has over {MAX_TAPS} taps")
        self.is_gated, self.index = kind.is_gated, read(module, kind.index)
        self.convolution = weight, bias, activation is not None, kind.is_gated
        self.projections = [read(module, name) for name in kind.projections]
        self.widths = [self.channels * (3 if kind.is_gated else 1)]  # of their outputs
        self.output = read(module, kind.output)
        self.tiles = read.tiles(self.output)
        self.state_shape: tuple[int, ...] | None = None
        if kind.rule is not None:
            self._read_rule(layer, kind.rule)

    def _read_rule(self, layer: FusedLayer, kind: DeltaRule) -> None:
        read, module = layer.read, layer.mixer
        norm = read(module, kind.norm.module)
        if not layer.is_own(norm) or read(norm, "activation") not in _SILU or read.hooks(norm):
            raise NotFused(f"its {kind.norm.module} is not transformers' own, or has a hook")
        heads, key_dim, value_dim = (read(module, name) for name in kind.state_shape)
        self.state_shape = heads, key_dim, value_dim
        self.widths += [heads * value_dim, heads, heads]
        if max(key_dim, value_dim) > MAX_STATE_SIDE:
            raise NotFused(f"its heads have over {MAX_STATE_SIDE} features")
        rates = (read.plain(module, name) for name in (kind.log_rate, kind.step_bias))
        self.rule = *rates, *read.norm(norm, kind.norm)[:2]

    def takes(self, x: Tensor, options: dict[str, Any]) -> bool:
        """Without a kernel, transformers' chunks beat a loop over a prompt's tokens."""
        cache = options["cache"]
        held = cache.layers[self.index] if isinstance(cache, Cache) else None
        return (
            (x.is_cpu or x.is_cuda or x.shape[1] == 1 or self.state_shape is None)
            and (cache is None or type(held) is LinearAttentionLayer)
            and all(options.get(name) is None for name in _PACKING)
        )

    def __call__(self, projected: list[Tensor], cache: Any) -> Tensor:
        """Takes what each projection gives, as (batch, length, features)."""
        x, *gates = projected
        held: Any = LinearAttentionLayer() if cache is None else cache.layers[self.index]
        if not held.has_previous_state[0]:
            self._begin(held, x)
        y = self._convolved(x, held)
        return y if self.state_shape is None else self._recalled([y, *gates], held)

    def in_file_order(self, y: Tensor) -> Tensor:
        """As a TiledLinear orders its input, for an op that stands in for it."""
        if self.tiles is None:
            return y
        return y.unflatten(-1, (*self.tiles[::-1], -1)).transpose(-3, -2).flatten(-3)

    def _begin(self, held: Any, x: Tensor) -> None:
        """A cache that was reset keeps its memory, in which it has put zeros."""
        shape, old = (len(x), self.channels, self.taps), held.conv_states[0]
        if old is None or (old.shape, old.dtype) != (shape, x.dtype):
            state = self.state_shape and x.new_empty(len(x), *self.state_shape, dtype=torch.float32)
            held.lazy_initialization(x.new_empty(shape), state)
        held.has_previous_state[0] = True

    def _convolved(self, x: Tensor, held: Any) -> Tensor:
        state = held.conv_states[0]
        if held.record_past or state.shape[2] != self.taps or not state.is_contiguous():
            # Inputs that may be taken back, or were: the op gets a copy of the latest.
            state = F.pad(state, (self.taps - state.shape[2], 0)).contiguous()
            held.update_conv_state(conv_input(x, self.is_gated))
        else:
            held.cumulative_length_linear.add_(x.shape[1])
        return causal_conv(x, state, *self.convolution)  # type: ignore[no-any-return]

    def _recalled(self, rows: list[Tensor], held: Any) -> Tensor:
        state = held.recurrent_states[0]
        if not held.record_past and state.is_contiguous():
            return gated_delta(*rows, state, *self.rule)  # type: ignore[no-any-return]
        # Each of the last tokens may be taken back, so the state before it is kept.
        length = rows[0].shape[1]
        kept = min(held.recurrent_states_to_keep, length) if held.record_past else 0
        sizes = [length - kept] * (length > kept) + [1] * kept
        outputs, states = [], []
        for part in zip(*(each.split(sizes, 1) for each in rows), strict=True):
            states.append(state := state.clone(memory_format=torch.contiguous_format))
            outputs.append(gated_delta(*part, state, *self.rule))
        held.update_recurrent_state(states)
        return torch.cat(outputs, 1)
