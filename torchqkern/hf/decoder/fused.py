"""A decoder layer's forward pass in three native calls, where transformers' makes over a hundred.

The half before attention, and the half after, are one call each if their projections are plain
quantized layers. A half with any other, such as a float or a LoRA layer, calls them as modules.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _AutoDispatchBelowAutograd

from torchqkern._kv.attention import attend, logit_options
from torchqkern.hf._cache import QuantCache, QuantLayer
from torchqkern.hf.decoder.parts import Arguments, NotNative, Parts, Reader

# The ops themselves: the Python objects around them would add a third to a small call.
_private = torch.ops._torchqkern
_rms_norm, _append_and_attend = (
    _private.rms_norm.default._op,
    _private.append_and_attend.default._op,
)
_before, _after = _private.before_attention.default._op, _private.after_attention.default._op


def inner_modules(
    module: nn.Module, read: Callable[[Any, str], Any] = getattr
) -> Iterator[tuple[str, nn.Module]]:
    """Those, by name, whose work the fused pass may do without calling them."""
    for name in module._modules:
        child = read(module, name)
        if not name.endswith(("_proj", "experts", "shared_expert_gate")):
            yield name, child
            yield from inner_modules(child, read)


def foreign_module(layer: nn.Module) -> tuple[str, nn.Module] | None:
    """The first that is not the model's own, and so may compute something else."""
    for name, module in inner_modules(layer):
        is_shared = name in ("act_fn", "activation_fn") or type(module) is nn.Dropout
        if not is_shared and type(module).__module__ != type(layer).__module__:
            return name, module
    return None


def _adds_noise(module: nn.Module, read: Reader) -> bool:
    """A part can be in training mode while its layer is not, as for Monte Carlo dropout."""
    amounts = (read(module, name) for name in ("p", "attention_dropout", "jitter_noise"))
    return any(amounts) and read(module, "training")


class Plan:
    """How to run one layer, for as long as it `is_current`. It records no gradients."""

    def __init__(self, layer: nn.Module) -> None:
        self.read = read = Reader()
        # Not through the reader, which would keep the layer's dict, and so this plan, in a cycle.
        self.scale = vars(layer).get("residual_multiplier", 1.0)
        modules = [module for _, module in inner_modules(layer, read)]
        # Once asked for any recording, transformers leaves idle hooks for all of them.
        hooks = {getattr(hook, "__name__", "") for m in modules for hook in read.hooks(m)}
        self.may_record = "output_capturing_hook" in hooks
        self.is_possible = (
            hooks <= {"output_capturing_hook"}
            and foreign_module(layer) is None
            and not any(_adds_noise(module, read) for module in modules)
        )
        if self.is_possible:
            try:
                self._read_layer(layer)
            except NotNative:  # a norm's weight is no plain tensor
                self.is_possible = False

    def is_current(self, layer: nn.Module) -> bool:
        return self.read.is_current() and vars(layer).get("residual_multiplier", 1.0) == self.scale

    def _read_layer(self, layer: nn.Module) -> None:
        read = self.read
        self.attention = attention = read(layer, "self_attn")
        self.block = read(layer, "mlp") or read(layer, "block_sparse_moe")
        self.index, self.head_dim = read(attention, "layer_idx"), read(attention, "head_dim")
        # Gemma 3's attention has this attribute too, and does not apply it.
        is_capped = attention.config.model_type == "gemma2"
        softcap = read(attention, "attn_logit_softcapping") if is_capped else None
        self.logits = logit_options(self.head_dim, read(attention, "scaling"), softcap)
        projections = (read(attention, f"{name}_proj") for name in ("qkv", "q", "k", "v"))
        self.projections = [module for module in projections if module is not None]

        # Before and after attention, then before and after the feed-forward block.
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [read(layer, f"{name}_layernorm") for name in names]
        if norms[2] is None:
            norms[1:3] = None, norms[1]
        self.norms = [norm and self._arguments(Parts.norm, norm) for norm in norms]
        self.rotation = self._arguments(self._list_before, None)
        self.before = self._try(self._list_before, norms[0])
        self.after = self._try(self._list_after, norms[1:])

    def _arguments(self, fill: Callable[[Parts, Any], None], given: Any) -> Arguments:
        parts = Parts(self.read)
        fill(parts, given)
        return parts.arguments()

    def _try(self, fill: Callable[[Parts, Any], None], given: Any) -> Arguments | None:
        try:
            return self._arguments(fill, given)
        except NotNative:
            return None

    def _list_before(self, parts: Parts, norm: nn.Module | None) -> None:
        """With no norm, for queries, keys and values that are projected already."""
        config = self.attention.config
        heads = config.num_attention_heads, config.num_key_value_heads
        heads = self.read(self.attention, "_own_heads", heads)  # in a sharded model
        parts.add(self.head_dim, *(count * self.head_dim for count in heads), norm is not None)
        if norm is not None:
            parts.norm(norm)
            parts.linear(self.projections[0])
            parts.add(len(self.projections) > 1)
            for module in self.projections[1:]:
                parts.linear(module)
        parts.optional_norm(self.read(self.attention, "q_norm"))
        parts.optional_norm(self.read(self.attention, "k_norm"))

    def _list_after(self, parts: Parts, norms: list[Any]) -> None:
        parts.add(self.scale)
        parts.linear(self.read(self.attention, "o_proj"))
        parts.optional_norm(norms[0])
        parts.norm(norms[1])
        parts.feed_forward(self.block)
        parts.optional_norm(norms[2])

    def _normalized(self, x: Tensor, which: int) -> Tensor:
        norm = self.norms[which]
        return x if norm is None else _rms_norm(x, *norm)

    def _attend(self, qkv: Any, pattern: Any, cache: Any, options: Any) -> Tensor:
        (query, key, value), (visible, causal, window) = qkv, pattern
        layer = cache.layers[self.index] if type(cache) is QuantCache else None
        if type(layer) is QuantLayer and layer.cache is not None:
            rest = visible, *self.logits, causal, window or 0
            return layer.update_and_attend(_append_and_attend, query, key, value, rest)
        if cache is not None:
            key, value = cache.update(key, value, self.index, kwargs=options)
        scale, softcap = self.logits
        return attend(query, key, value, visible, 0.0, causal, scale, True, softcap, window, None)

    def run(self, x: Tensor, angles: Any, pattern: Any, cache: Any, options: Any) -> Tensor:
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
            y = self.attention.o_proj(y.transpose(1, 2).flatten(2))
            x = x.add(self._normalized(y, 1), alpha=self.scale)
            y = self.block(self._normalized(x, 2))
            return x.add(self._normalized(y, 3), alpha=self.scale)
