"""A decoder layer as the layer's ops, on any device. On CUDA each is one launch at decode:

    norm, Q, K, V -> RoPE and KV write -> attention -> O, residual
                  -> norm, gate, up, activation -> down, residual

A norm after a block, as Gemma has, is one more for each; experts have a router before them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchqkern._architectures.layer import Called, Mixture, Mlp
from torchqkern._kv.step import balance_of
from torchqkern._ops.attention import paged_attention
from torchqkern._ops.fused import fused_linear, fused_moe_ffn
from torchqkern._ops.layer import add_norm, rope, rope_write, route
from torchqkern._weights.moe import gate_options
from torchqkern.hf._attention import planned_window
from torchqkern.hf._cache import QuantCache, QuantLayer
from torchqkern.hf._mask import Pattern
from torchqkern.hf.decoder.layer import FusedLayer
from torchqkern.hf.decoder.reader import NormWeights, NotFused

# Takes (tokens, features), a norm to apply to that first, and a residual to add the result to.
Block = Callable[[Tensor, NormWeights | None, Tensor | None], Tensor]
_NO_NORM = None, 0.0, 0.0


def _normalized(x: Tensor, norm: NormWeights | None) -> Tensor:
    return x if norm is None else add_norm(x, None, None, 0.0, *norm, 1.0)[1]  # type: ignore[no-any-return]


def _product(layer: FusedLayer, modules: list[nn.Module], activation: str | None = None) -> Block:
    """The projections' outputs side by side, or the gated product of their halves."""
    packed, scales, biases, formats, rows, columns, modes = map(
        list, zip(*map(layer.read.matrix, modules), strict=True)
    )
    if len(set(modes)) > 1:
        raise NotFused("they differ in their setting of activations")
    weights, scale = (packed, scales, biases, " ".join(formats), rows, columns[0]), layer.scale

    def run(x: Tensor, norm: NormWeights | None, residual: Tensor | None) -> Any:
        epilogue = activation, residual, 1.0 if residual is None else scale
        return fused_linear(x, *weights, *(norm or _NO_NORM), *epilogue, modes[0])

    return run


def _mlp(layer: FusedLayer, block: nn.Module, kind: Mlp) -> Block:
    gate_up = [layer.read(block, name) for name in kind.projections]
    first = _product(layer, gate_up, layer.activation(block, kind))
    second = _product(layer, [layer.read(block, kind.down)])
    return lambda x, norm, residual: second(first(x, norm, None), None, residual)


def _experts(layer: FusedLayer, experts: nn.Module) -> Callable[..., Tensor]:
    """Takes the routed tokens, and then the residual, its scale, and a shared expert's part."""
    read = layer.read
    if read(experts, "keep_on_cpu"):
        raise NotFused("they are kept on the CPU")
    *gate_up, down = read.experts(experts)
    stacks = [(m.packed, m.scales, m.format) for m in (*gate_up, down)]
    stacks[1:1] = [(None, None, None)] * (2 - len(gate_up))  # type: ignore[list-item]
    activation, biases = read(experts, "activation"), ("gate_up_bias", "down_bias")
    gating = gate_options(activation, read(experts, "alpha"), read(experts, "limit"))
    weights = [part for stack in stacks for part in stack] + [read(experts, b) for b in biases]
    options = down.columns, *gating, down.activations
    return lambda x, ids, shares, *epilogue: fused_moe_ffn(
        x, ids, shares, *weights, *options, *epilogue
    )


def _called_experts(experts: nn.Module) -> Callable[..., Tensor]:
    def run(x: Tensor, ids: Tensor, shares: Tensor, *epilogue: Any) -> Tensor:
        residual, scale, shared, shared_weight = epilogue
        y = experts(x, ids.long(), shares).to(x.dtype)
        if shared is not None:
            y = torch.addcmul(y, shared, shared_weight[:, None]).to(x.dtype)
        return y if residual is None else residual.add(y, alpha=scale)  # type: ignore[no-any-return]

    return run


def _mixture(layer: FusedLayer, block: nn.Module, kind: Mixture) -> Block:
    read, router, scale = layer.read, layer.router(kind), layer.scale
    shared, shared_gate = None, None
    if kind.shared is not None:
        module, gate = read(block, kind.shared.module), read(block, kind.shared_gate)
        if (
            not layer.is_own(module)
            or type(gate) is not nn.Linear
            or read(gate, "bias") is not None
        ):
            raise NotFused("the shared expert or its gate is not transformers' own")
        if read.hooks(module) or read.hooks(gate):
            raise NotFused("the shared expert or its gate has a hook")
        shared, shared_gate = _mlp(layer, module, kind.shared), read.plain(gate, "weight")
    module = read(block, kind.experts)
    experts = layer.attempt("the experts", _experts, module) or _called_experts(module)

    def run(x: Tensor, norm: Any, residual: Tensor | None) -> Tensor:
        normed, ids, shares, weight = route(x, *norm, *router, shared_gate)
        more = (None, None) if shared is None else (shared(normed, None, None), weight)
        return experts(normed, ids, shares, residual, 1.0 if residual is None else scale, *more)

    return run


def _feed_forward(layer: FusedLayer) -> Block:
    kind = layer.kind.feed_forward
    if isinstance(kind, Called):
        raise NotFused(kind.reason)
    if isinstance(kind, Mlp):
        return _mlp(layer, layer.block, kind)
    return _mixture(layer, layer.block, kind)


def _called(modules: list[Any], scale: float) -> Callable[..., Tensor]:
    """A Block of modules, which get their input as (batch, length, features)."""

    def run(shape: Any, x: Tensor, norm: NormWeights | None, residual: Tensor | None) -> Tensor:
        x = _normalized(x, norm).unflatten(0, shape)
        outputs = [module(x) for module in modules]
        y = (torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]).flatten(0, 1)
        return y if residual is None else residual.add(y, alpha=scale)  # type: ignore[no-any-return]

    return run


class ComposedLayer(FusedLayer):
    def prepare(self) -> None:
        self._check_norms(*self.norms, *self.head_norms, *self.wide_norms)
        query, key = self.head_norms
        if query and key and query[1:] != key[1:]:
            raise NotFused("the norms of its queries and keys differ in their epsilon")
        weights = (norm and norm.weight for norm in self.head_norms)
        self.rotation = *self.heads, *weights, *(query or key or _NO_NORM)[1:]
        before, after = self.projections, [self.output]
        self.qkv = self._block("the projections before attention", before, _product, before)
        self.project = self._block("the projections after attention", after, _product, after)
        self._prepare_feed()

    def _check_norms(self, *norms: NormWeights | None) -> None:
        if any(norm and norm.weight.dtype != self.dtype for norm in norms):
            raise NotFused(f"a norm's weight is not in {self.dtype}")

    def _prepare_feed(self) -> None:
        self.feed = self._block("the feed-forward projections", [self.call_block], _feed_forward)

    def _block(self, what: str, modules: list[Any], make: Any, *given: Any) -> Any:
        """A Block that takes (batch, length) first."""
        block = self.attempt(what, make, *given)
        return _called(modules, self.scale) if block is None else lambda _, *rest: block(*rest)

    def _widely_normalized(self, qkv: Tensor) -> Tensor:
        heads, kv_heads = self.heads
        *parts, value = qkv.split([n * self.head_dim for n in (heads, kv_heads, kv_heads)], -1)
        normed = map(_normalized, map(Tensor.contiguous, parts), self.wide_norms)
        return torch.cat([*normed, value], -1)

    def _step(self, cache: Any, qkv: tuple[Tensor, ...], pattern: Pattern, options: Any) -> Tensor:
        """One token of each sequence, at the positions that have been planned on the device."""
        layer = cache.layers[self.index]
        step, rows, (scale, softcap) = layer.step, layer.rows, self.logits
        keys, values, balance = rows.keys, rows.values, balance_of(rows)
        pools, formats = (rows.pool.key_rows, rows.pool.value_rows), (keys.format, values.format)
        has_offsets = (softcap != 0 or self.sinks is not None) and balance is not None
        query, offsets = rope_write(
            *(*qkv, *self.rotation, *pools, step.slots, *formats),
            *(balance, keys.rotation, values.rotation, has_offsets),
        )
        if self.kind.attention.query_scale is not None:
            query = self.scaled(query[:, :, None], cache, options)[:, :, 0]
        *places, key_mask = step.places
        y = paged_attention(
            *(query, *pools, *formats, *places, self.sinks, scale, softcap),
            *(planned_window(pattern), key_mask, offsets if has_offsets else None, values.rotation),
        )[0]
        return y[..., : values.head_dim].flatten(1)  # type: ignore[no-any-return]

    def _attention(
        self, shape: Any, qkv: tuple[Tensor, ...], pattern: Pattern, cache: Any, options: Any
    ) -> Tensor:
        layer = cache.layers[self.index] if type(cache) is QuantCache else None
        is_shared = self.kind.attention.shared_kv is not None
        if type(layer) is QuantLayer and layer.step is not None and not is_shared:
            return self._step(cache, qkv, pattern, options)
        heads = [x.unflatten(0, shape).transpose(1, 2) for x in rope(*qkv, *self.rotation)]
        heads[0] = self.scaled(heads[0], cache, options)
        return self.attend(heads, pattern, cache, options).transpose(1, 2).flatten(2).flatten(0, 1)

    def _add(self, block: Any, shape: Any, y: Tensor, norms: Any, x: Tensor) -> Tensor:
        """x + scale * after(block(before(y))), for the norms before and after."""
        before, after = norms
        if after is None:
            return block(shape, y, before, x)  # type: ignore[no-any-return]
        update = block(shape, y, before, None)
        return add_norm(x, update, after.weight, after.eps, None, 0.0, after.offset, self.scale)[0]  # type: ignore[no-any-return]

    def run(self, x: Tensor, angles: Any, pattern: Pattern, cache: Any, options: Any) -> Tensor:
        shape, x = x.shape[:2], x.flatten(0, 1)
        cos, sin = (each.expand(*shape, -1).flatten(0, 1) for each in self.angles(angles))
        qkv, gate = self.without_gate(self.qkv(shape, x, self.norms[0], None))
        qkv = self.with_blank_keys(qkv)
        if self.wide_norms:
            qkv = self._widely_normalized(qkv)
        if self.turns_neighbours:
            heads = qkv.view(*shape, -1, self.head_dim)[:, :, : sum(self.heads)]
            heads.copy_(self.turned(heads, angles))
        if self.value_eps is not None:
            value = qkv.unflatten(1, (-1, self.head_dim))[:, -self.heads[1] :]
            value.copy_(self.normalized_values(value))
        y = self._attention(shape, (qkv, cos, sin), pattern, cache, options)
        y = y if gate is None else y * gate.flatten(1)
        x = self._add(self.project, shape, y, (None, self.norms[1]), x)
        return self._add(self.feed, shape, x, self.norms[2:], x).unflatten(0, shape)
