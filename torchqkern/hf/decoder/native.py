"""A decoder layer on the CPU in three native calls, where transformers' makes over a hundred.

The half before attention, and the half after, are one call each if their projections are plain
quantized layers. A half with any other calls them as modules. At a decode step, layers with no such
half share one call; see queue.py.
"""

from collections.abc import Callable
from ctypes import Structure
from typing import Any

import torch
from torch import Tensor
from torch._C import _AutoDispatchBelowAutograd

from torchqkern._architectures.layer import Called, Mlp
from torchqkern._kv.batch import BatchStep
from torchqkern._kv.contiguous import Contiguous
from torchqkern.hf._attention import planned_window
from torchqkern.hf._cache import QuantCache, QuantLayer
from torchqkern.hf._mask import Pattern
from torchqkern.hf.decoder.layer import FusedLayer
from torchqkern.hf.decoder.parts import (
    AfterAttention,
    Arguments,
    BeforeAttention,
    CachePart,
    FeedForwardPart,
    Parts,
)
from torchqkern.hf.decoder.reader import NotFused

# The ops themselves: the Python objects around them would add a third to a small call.
_private = torch.ops._torchqkern
_rms_norm, _append_and_attend = (
    _private.rms_norm.default._op,
    _private.append_and_attend.default._op,
)
_write_and_attend = _private.write_and_attend.default._op
_before, _after = _private.before_attention.default._op, _private.after_attention.default._op


def _arguments(make: Callable[..., Structure], *given: Any) -> Arguments:
    parts = Parts()
    return parts.arguments(make(parts, *given))


def _can_append(layer: Any) -> bool:
    return layer is not None and layer.step is None and layer.rows.length > 0


def aim(part: CachePart, rows: Contiguous, pattern: Pattern, tensors: list[Tensor]) -> None:
    """At the room that has been made in `rows`. What the part names is added to `tensors`."""
    (mask, causal, window), pool, balance = pattern, rows.pool, rows.keys.balance
    tensors += pool.key_rows, pool.value_rows
    part.keys, part.values, part.balance, part.mask = len(tensors) - 1, len(tensors), 0, 0
    if balance is not None:
        tensors.append(balance)
        part.balance = len(tensors)
    if mask is not None:
        tensors.append(mask)
        part.mask = len(tensors)
    part.first, part.at = rows.end - rows.seen_before(rows.length), rows.end
    part.is_causal, part.window = causal != "none", window or 0


class NativeLayer(FusedLayer):
    # If the native call does all of it.
    whole: tuple[list[Tensor], BeforeAttention, AfterAttention] | None = None

    def prepare(self) -> None:
        norms = *self.norms, *self.wide_norms
        self.lone_norms = [norm and _arguments(Parts.norm, norm) for norm in norms]
        self.rotation = _arguments(self._rotation)
        parts = Parts()
        before, after = (
            self.attempt(f"the projections {half} attention", make, parts)
            for half, make in (("before", NativeLayer._before), ("after", NativeLayer._after))
        )
        self.before, self.after = (
            before and parts.arguments(before),
            after and parts.arguments(after),
        )
        extras = self.value_eps is not None, self.kind.attention.query_scale, self.kind.finish
        if before and after and not (any(extras) or self.turns_neighbours):
            self.whole = parts.tensors, before, after

    def _rotation(self, parts: Parts) -> BeforeAttention:
        """For queries, keys and values that are projected already."""
        whole = BeforeAttention(self.head_dim, *(count * self.head_dim for count in self.heads))
        whole.query_norm, whole.key_norm = map(parts.norm, self.head_norms)
        return whole

    def _before(self, parts: Parts) -> BeforeAttention:
        if self.kind.attention.is_gated:
            raise NotFused("the queries come with a gate")
        if self.kind.attention.shared_kv == "takes":
            raise NotFused("there are only queries")
        if self.wide_norms:
            raise NotFused("the norms of queries and keys span all heads")
        if self.norms[0] is None:
            raise NotFused("attention has no norm before it")
        whole = self._rotation(parts)
        whole.norm = parts.norm(self.norms[0])
        for name, module in zip(("query", "key", "value"), self.projections, strict=False):
            setattr(whole, name, parts.matrix(self.read.matrix(module)))
        return whole

    def _after(self, parts: Parts) -> AfterAttention:
        if self.norms[2] is None:
            raise NotFused("the feed-forward block has no norm before it")
        output, norms = parts.matrix(self.read.matrix(self.output)), map(parts.norm, self.norms[1:])
        return AfterAttention(self.scale, output, *norms, self._feed_forward(parts))

    def _feed_forward(self, parts: Parts) -> FeedForwardPart:
        read, block, kind = self.read, self.block, self.kind.feed_forward
        if isinstance(kind, Called):
            raise NotFused(kind.reason)
        if isinstance(kind, Mlp):
            part, activation = FeedForwardPart(experts=1, top_k=1), self.activation(block, kind)
            matrices = [read.matrix(read(block, name)) for name in (*kind.projections, kind.down)]
            biases = [matrix.bias for matrix in matrices]
        elif kind.shared is not None:
            raise NotFused("there is a shared expert")
        else:
            experts = read(block, kind.experts)
            matrices, (router, top_k, normalize) = read.experts(experts), self.router(kind)
            part = FeedForwardPart(router=parts.listed(router), top_k=top_k, renormalizes=normalize)
            part.experts, activation = read(experts, "num_experts"), read(experts, "activation")
            biases = [read(experts, "gate_up_bias"), read(experts, "down_bias")]
        if activation not in ("silu", "gelu_tanh"):
            raise NotFused(f"the activation is {activation}")
        if any(bias is not None for bias in biases):
            raise NotFused("the feed-forward block has biases")
        part.is_gelu = activation == "gelu_tanh"
        names = ("gate", "up", "down") if len(matrices) == 3 else ("gate", "down")
        for name, matrix in zip(names, matrices, strict=True):
            setattr(part, name, parts.matrix(matrix))
        return part

    def _normalized(self, x: Tensor, which: int) -> Tensor:
        norm = self.lone_norms[which]
        return _rms_norm(x, *norm) if norm else x  # type: ignore[no-any-return]

    def _layer_of(self, cache: Any) -> Any:
        """Its layer of the cache, if the native calls can write to that and attend."""
        layer = cache.layers[self.index] if type(cache) is QuantCache else None
        if type(layer) is not QuantLayer or (rows := layer.rows) is None:
            return None
        if self.sinks is not None or self.kind.attention.shared_kv:
            return None
        return None if rows.keys.padding or rows.values.padding else layer

    def cached_in(self, cache: Any) -> Any:
        """The same, if they can append to it."""
        layer = self._layer_of(cache)
        return layer if _can_append(layer) else None

    def cache_part(self, rows: Contiguous) -> CachePart:
        """All but what `aim` sets."""
        keys, values, part = rows.keys, rows.values, CachePart()
        part.key_rotation, part.value_rotation = keys.rotation, values.rotation
        part.key_format, part.value_format = keys.format.encode(), values.format.encode()
        part.scale, part.softcap = self.logits
        return part

    def _write_and_attend(self, layer: Any, qkv: Any, pattern: Pattern) -> Tensor:
        step, pool, keys, values = layer.step, layer.rows.pool, layer.rows.keys, layer.rows.values
        return _write_and_attend(  # type: ignore[no-any-return]
            *(*qkv, pool.key_rows, pool.value_rows, keys.format, values.format),
            *(keys.balance, keys.rotation, values.rotation, step.slots, *step.places[:3]),
            *(*self.logits, planned_window(pattern)),
        )

    def attend(self, qkv: Any, pattern: Pattern, cache: Any, options: Any) -> Tensor:
        layer = self._layer_of(cache)
        if layer is not None and type(layer.step) is BatchStep:
            return self._write_and_attend(layer, qkv, pattern)
        if not _can_append(layer):
            return super().attend(qkv, pattern, cache, options)
        parts, key, rows = Parts(), qkv[1], layer.rows
        kept = rows.make_room(key.shape[2], layer.undo_to)
        part = self.cache_part(rows)
        aim(part, rows, pattern, parts.tensors)
        y: Tensor = _append_and_attend(*qkv, *parts.arguments(part))
        rows.appended(key.shape[2], kept, key.dtype)
        return y

    def run(self, x: Tensor, angles: Any, pattern: Pattern, cache: Any, options: Any) -> Tensor:
        cos, sin = self.angles(angles)
        with _AutoDispatchBelowAutograd():
            if self.before is not None:
                (query, key, value), gate = _before(x, cos, sin, *self.before), None
            else:
                y = self._normalized(x, 0)
                parts = [project(y) for project in self.projections]
                if self.wide_norms:
                    parts[:2] = self._normalized(parts[0], 4), self._normalized(parts[1], 5)
                y, gate = self.without_gate(self.with_blank_keys(torch.cat(parts, -1)))
                query, key, value = _before(y, cos, sin, *self.rotation)
            if self.turns_neighbours:
                for heads in (query.transpose(1, 2), key.transpose(1, 2)):
                    heads.copy_(self.turned(heads, angles))
            qkv = self.scaled(query, cache, options), key, self.normalized_values(value)
            y = self.attend(qkv, pattern, cache, options)
            if gate is not None:
                y.mul_(gate.transpose(1, 2))
            if self.after is not None:
                return _after(x, y, *self.after)
            return self.finished(x, self.output(y.transpose(1, 2).flatten(2)))

    def finished(self, x: Tensor, projected: Tensor) -> Tensor:
        """The rest of the layer, with its feed-forward block as a module."""
        x = x.add(self._normalized(projected, 1), alpha=self.scale)
        y = self.call_block(self._normalized(x, 2))
        return x.add(self._normalized(y, 3), alpha=self.scale)
