"""A decoder layer's forward pass in three native calls, where transformers' makes over a hundred.

The half before attention, and the half after, are one call each if their projections are plain
quantized layers. A half with any other, such as a float or a LoRA layer, calls them as modules.
"""

from collections.abc import Callable, Iterator
from ctypes import Structure
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _AutoDispatchBelowAutograd

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Layer, Mixture, Mlp, Norm
from torchqkern._kv.attention import attend, logit_options
from torchqkern.hf._attention import attend_planned
from torchqkern.hf._cache import Planned, QuantCache, QuantLayer
from torchqkern.hf._mask import Pattern
from torchqkern.hf.decoder.parts import (
    AfterAttention,
    Arguments,
    BeforeAttention,
    NotNative,
    Parts,
)
from torchqkern.hf.decoder.reader import Reader

# The ops themselves: the Python objects around them would add a third to a small call.
_private = torch.ops._torchqkern
_rms_norm, _append_and_attend = (
    _private.rms_norm.default._op,
    _private.append_and_attend.default._op,
)
_before, _after = _private.before_attention.default._op, _private.after_attention.default._op


def _norms(kind: Layer) -> list[Norm | None]:
    return [
        kind.before_attention,
        kind.after_attention,
        kind.before_feed_forward,
        kind.after_feed_forward,
    ]


def _own_modules(layer: nn.Module, kind: Layer, read: Reader) -> Iterator[tuple[str, nn.Module]]:
    """Those, by name, whose work the fused pass does as if they were of the model's own classes."""
    attention, block = kind.attention, kind.feed_forward
    router = block.router if isinstance(block, Mixture) else None
    inner: dict[Any, Any] = {attention: (attention.query_norm, attention.key_norm), block: [router]}
    for part in filter(None, (*_norms(kind), attention, block)):
        yield part.module, (module := read.child(layer, part.module))
        for child in filter(None, inner.get(part, ())):
            yield f"{part.module}.{child.module}", read(module, child.module)


def foreign_module(
    layer: nn.Module, architecture: Architecture, read: Reader
) -> tuple[str, nn.Module] | None:
    """The first that is not the model's own, and so may compute something else."""
    kind = architecture.layer(layer)
    for name, module in _own_modules(layer, kind, read):
        if architecture.class_of(module) is None:
            return name, module
    dropouts = ((name, read.child(layer, name)) for name in kind.dropouts)
    return next((found for found in dropouts if type(found[1]) is not nn.Dropout), None)


class FusedLayer:
    """How to run one layer, for as long as it `is_current`. It records no gradients."""

    def __init__(self, layer: nn.Module, architecture: Architecture) -> None:
        self.read, self.kind = Reader(), architecture.layer(layer)
        self.scale = self._residual_scale(layer)
        self.may_record = False
        self.is_possible = foreign_module(layer, architecture, self.read) is None
        try:
            if self.is_possible:
                self._read_layer(layer)
        except NotNative:
            self.is_possible = False

    def is_current(self, layer: nn.Module) -> bool:
        return self.read.is_current() and self._residual_scale(layer) == self.scale

    def _residual_scale(self, layer: nn.Module) -> float:
        """Not through the reader, which would hold the layer, and so this object, in a cycle."""
        name = self.kind.residual_scale
        return 1.0 if name is None else getattr(layer, name)

    def _check_skipped(self, layer: nn.Module) -> None:
        """No module that goes uncalled may have a hook, or add noise."""
        read, kind = self.read, self.kind
        noises = [(read.child(layer, name), "p") for name in kind.dropouts]
        skipped = [module for _, module in _own_modules(layer, kind, read)]
        skipped += [module for module, _ in noises]
        noises.append((self.attention, kind.attention.dropout))
        if isinstance(kind.feed_forward, Mlp):
            skipped.append(read(self.block, kind.feed_forward.activation))
        elif kind.feed_forward.jitter is not None:
            noises.append((self.block, kind.feed_forward.jitter))
        # Once asked for any recording, transformers leaves idle hooks for all of them.
        hooks = {getattr(hook, "__name__", "") for m in skipped for hook in read.hooks(m)}
        self.may_record = "output_capturing_hook" in hooks
        # A part can be in training mode while its layer is not, as for Monte Carlo dropout.
        is_noisy = any(
            read(module, amount) and read(module, "training") for module, amount in noises
        )
        if is_noisy or hooks - {"output_capturing_hook"}:
            raise NotNative

    def _read_layer(self, layer: nn.Module) -> None:
        read, kind = self.read, self.kind.attention
        self.attention = attention = read.child(layer, kind.module)
        self.block = read.child(layer, self.kind.feed_forward.module)
        self._check_skipped(layer)
        self.index, self.head_dim = read(attention, kind.index), read(attention, kind.head_dim)
        options = read(attention, kind.scale), read(attention, kind.softcap)
        self.logits = logit_options(self.head_dim, *options)[1:]
        self.projections = [read(attention, name) for name in kind.projections]
        self.output = read(attention, kind.output)

        norms = [(norm and read.child(layer, norm.module), norm) for norm in _norms(self.kind)]
        self.norms: list[Any] = [norm[1] and self._arguments(Parts.norm, *norm) for norm in norms]
        self.rotation = self._arguments(self._before, None)
        self.before = self._try(self._before, norms[0])
        self.after = self._try(self._after, norms[1:])

    def _arguments(self, make: Callable[..., Structure], *given: Any) -> Arguments:
        parts = Parts(self.read)
        return parts.arguments(make(parts, *given))

    def _try(self, make: Callable[..., Structure], given: Any) -> Arguments | None:
        try:
            return self._arguments(make, given)
        except NotNative:
            return None

    def _before(self, parts: Parts, norm: Any) -> BeforeAttention:
        """With no norm, for queries, keys and values that are projected already."""
        attention, kind = self.attention, self.kind.attention
        heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        heads = self.read(attention, "_own_heads", heads)  # in a sharded model
        whole = BeforeAttention(self.head_dim, *(count * self.head_dim for count in heads))
        for name, each in (("query_norm", kind.query_norm), ("key_norm", kind.key_norm)):
            if each is not None:
                setattr(whole, name, parts.norm(self.read(attention, each.module), each))
        if norm is not None:
            whole.norm = parts.norm(*norm)
            for name, module in zip(("query", "key", "value"), self.projections, strict=False):
                setattr(whole, name, parts.matrix(module))
        return whole

    def _after(self, parts: Parts, norms: list[Any]) -> AfterAttention:
        return AfterAttention(
            self.scale,
            parts.matrix(self.output),
            *(parts.norm(*norm) for norm in norms),
            parts.feed_forward(self.block, self.kind.feed_forward),
        )

    def _normalized(self, x: Tensor, which: int) -> Tensor:
        norm = self.norms[which]
        return x if norm is None else _rms_norm(x, *norm)

    def _append_and_attend(self, layer: Any, qkv: Any, pattern: Pattern) -> Tensor:
        (query, key, value), (visible, causal, window), rows = qkv, pattern, layer.rows
        count, keys, values = key.shape[2], rows.keys, rows.values
        kept = rows.make_room(count, layer.undo_to)
        y = _append_and_attend(
            *(query, key, value, rows.pool.key_rows, rows.pool.value_rows),
            *(keys.format, values.format, keys.balance, keys.rotation, values.rotation),
            *(rows.end - rows.seen_before(rows.length), rows.end),
            *(visible, *self.logits, causal, window or 0),
        )
        rows.dtype = key.dtype
        rows.advance(count, kept)
        return y  # type: ignore[no-any-return]

    def _attend(self, qkv: Any, pattern: Pattern, cache: Any, options: Any) -> Tensor:
        layer = cache.layers[self.index] if type(cache) is QuantCache else None
        rows = layer.rows if type(layer) is QuantLayer and layer.step is None else None
        if rows is not None and rows.length and not (rows.keys.padding or rows.values.padding):
            return self._append_and_attend(layer, qkv, pattern)
        (query, key, value), (visible, causal, window) = qkv, pattern
        scale, softcap = self.logits
        if cache is not None:
            key, value = cache.update(key, value, self.index, kwargs=options)
        if isinstance(key, Planned):
            return attend_planned(query, key, value, pattern, scale, softcap)
        return attend(query, key, value, visible, 0.0, causal, scale, True, softcap, window, None)

    def run(self, x: Tensor, angles: Any, pattern: Pattern, cache: Any, options: Any) -> Tensor:
        """x: (batch, length, hidden); `angles` is RoPE's (cos, sin)."""
        with _AutoDispatchBelowAutograd():
            if self.before is not None:
                qkv = _before(x, *angles, *self.before)
            else:
                y = self._normalized(x, 0)
                y = torch.cat([project(y) for project in self.projections], -1)
                qkv = _before(y, *angles, *self.rotation)
            y = self._attend(qkv, pattern, cache, options)
            if self.after is not None:
                return _after(x, y, *self.after)
            y = self.output(y.transpose(1, 2).flatten(2))
            x = x.add(self._normalized(y, 1), alpha=self.scale)
            y = self.block(self._normalized(x, 2))
            return x.add(self._normalized(y, 3), alpha=self.scale)
