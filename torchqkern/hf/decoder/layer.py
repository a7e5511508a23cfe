"""FusedLayer: a decoder layer's modules, read by its architecture's description.

A subclass runs them in few calls. Whatever it cannot fuse, such as a float or a LoRA projection, it
calls as a module, and says so in `notes`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchqkern._architectures.base import Architecture
from torchqkern._architectures.layer import Called, Layer, Mixer, Mixture, Mlp, Norm, activation_of
from torchqkern._kv.attention import attend, logit_options
from torchqkern.hf._attention import attend_planned
from torchqkern.hf._cache import Planned
from torchqkern.hf._mask import Pattern
from torchqkern.hf._snapshot import IDLE_HOOK
from torchqkern.hf.decoder.reader import NotFused, Reader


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
    head_norms = attention.query_norm, attention.key_norm, attention.value_norm, attention.rope.norm
    inner: dict[Any, Any] = {attention: head_norms, block: [router]}
    fused_block = None if isinstance(block, Called) else block
    for part in filter(None, (*_norms(kind), None if kind.mixer else attention, fused_block)):
        yield part.module, (module := read.child(layer, part.module))
        for child in filter(None, inner.get(part, ())):
            yield f"{part.module}.{child.module}", read(module, child.module)


def _caller(children: dict[str, Any], kind: Mlp | Mixture | Called) -> Any:
    """What runs the feed-forward block as transformers does."""
    block = children[kind.module]
    if not isinstance(kind, Called):
        return block
    if kind.run is not None:
        return partial(kind.run, children)
    return (lambda x: block(x)[0]) if kind.gives_tuple else block


class FusedLayer:
    """How to run one layer, for as long as it `is_current`. It records no gradients.

    With an `obstacle`, the layer must run as transformers has it.
    """

    def __init__(self, layer: nn.Module, architecture: Architecture, dtype: torch.dtype) -> None:
        self.read, self.dtype, self._class = Reader(), dtype, type(layer)
        self.is_own, self._obstacle_of = architecture.class_of, architecture.obstacle
        self.obstacle = self._stated = architecture.obstacle(layer)
        self.kind = Layer() if self.obstacle else architecture.layer(layer)
        self.scale = self._residual_scale(layer)
        self.notes: list[str] = []
        if self.obstacle:
            return
        try:
            self._check_classes(layer)
            self._read_modules(layer)
            if self.kind.mixer is None:
                self._read_attention(layer)
            else:
                self._read_mixer(layer, self.kind.mixer)
            self._check_skipped(layer)
            self.prepare()
        except NotFused as error:
            self.obstacle = str(error)

    def prepare(self) -> None:
        """Reads the weights."""
        raise NotImplementedError

    def run(self, x: Tensor, angles: Any, pattern: Pattern, cache: Any, options: Any) -> Tensor:
        """x: (batch, length, hidden); `angles` is the model's position_embeddings."""
        raise NotImplementedError

    def is_current(self, layer: nn.Module) -> bool:
        is_same = type(layer) is self._class and self._residual_scale(layer) == self.scale
        return is_same and self._obstacle_of(layer) == self._stated and self.read.is_current()

    def _residual_scale(self, layer: nn.Module) -> float:
        """Not through the reader, which would hold the layer, and so this object, in a cycle."""
        name = self.kind.residual_scale
        return 1.0 if name is None else getattr(layer, name)

    def _check_classes(self, layer: nn.Module) -> None:
        """A module that is not the model's own may compute something else."""
        for name, module in _own_modules(layer, self.kind, self.read):
            if not self.is_own(module):
                raise NotFused(f"its {name} is a {type(module).__name__}")
        for name in self.kind.dropouts:
            if type(module := self.read.child(layer, name)) is not nn.Dropout:
                raise NotFused(f"its {name} is a {type(module).__name__}")

    def _read_modules(self, layer: nn.Module) -> None:
        read = self.read
        self.block = read.child(layer, self.kind.feed_forward.module)
        self.call_block = _caller(layer._modules, self.kind.feed_forward)
        self.norms: list[Any] = [
            n and read.norm(read.child(layer, n.module), n) for n in _norms(self.kind)
        ]

    def _read_mixer(self, layer: nn.Module, kind: Mixer) -> None:
        self.mixer = self.read.child(layer, kind.module)
        self.config = next(vars(m)["config"] for m in layer.modules() if "config" in vars(m))

    def _read_attention(self, layer: nn.Module) -> None:
        read, kind = self.read, self.kind.attention
        self.attention = attention = read.child(layer, kind.module)
        self.config = attention.config
        self.index, self.head_dim = read(attention, kind.index), read(attention, kind.head_dim)
        count = attention.config.num_attention_heads  # that of KV heads may differ between layers
        heads = count, count // read(attention, "num_key_value_groups")
        self.heads = read(attention, "_own_heads", heads)  # in a sharded model
        if kind.shared_kv == "takes":  # see with_blank_keys
            self.heads = self.heads[0], 1
        options = read(attention, kind.scale), read(attention, kind.softcap)
        self.logits = logit_options(self.head_dim, *options)[1:]
        self.sinks = None if kind.sinks is None else read.plain(attention, kind.sinks)
        self.turns = bool(read(attention, kind.rope.is_used, True))
        self.projections = [read(attention, name) for name in kind.projections]
        self.output = read(attention, kind.output)
        norms = [
            n and read.norm(read(attention, n.module), n) for n in (kind.query_norm, kind.key_norm)
        ]
        self.head_norms: list[Any] = [None, None] if kind.norms_span_heads else norms
        self.wide_norms: list[Any] = norms if kind.norms_span_heads else []
        self.value_eps, self.turned_eps = map(self._weightless, (kind.value_norm, kind.rope.norm))
        self.turns_neighbours = kind.rope.pairs == "neighbours" and bool(
            self.turns or kind.rope.norm
        )

    def _weightless(self, norm: Norm | None) -> float | None:
        """The epsilon of such a norm of attention's."""
        if norm is None:
            return None
        if self.read(module := self.read(self.attention, norm.module), "weight") is not None:
            raise NotFused(f"its {norm.module} has a weight")
        return self.read(module, norm.eps)  # type: ignore[no-any-return]

    def _check_skipped(self, layer: nn.Module) -> None:
        """No module that goes uncalled may have a hook, or add noise."""
        read, kind = self.read, self.kind
        skipped = dict(_own_modules(layer, kind, read))
        skipped |= {name: read.child(layer, name) for name in kind.dropouts}
        noises = dict.fromkeys(kind.dropouts, "p") | {kind.attention.module: kind.attention.dropout}
        if isinstance(block := kind.feed_forward, Mlp):
            if block.activation is not None:
                skipped[f"{block.module}.{block.activation}"] = read(self.block, block.activation)
        elif isinstance(block, Mixture) and block.jitter is not None:
            noises[block.module] = block.jitter
        self.may_record = False
        for name, module in skipped.items():
            hooks = {getattr(hook, "__name__", "") for hook in read.hooks(module)}
            self.may_record |= IDLE_HOOK in hooks
            if hooks - {IDLE_HOOK}:
                raise NotFused(f"its {name} has a hook")
            # A part can be in training mode while its layer is not, as for Monte Carlo dropout.
            if read(module, noises.get(name)) and read(module, "training"):
                raise NotFused(f"its {name} is in training mode")

    def attempt(self, what: str, make: Callable[..., Any], *given: Any) -> Any:
        """make(self, *given), or None, with a note, if that part cannot be fused."""
        try:
            return make(self, *given)
        except NotFused as error:
            self.notes.append(f"{what} are called as modules, since {error}")
            return None

    def activation(self, block: nn.Module, kind: Mlp) -> str:
        if kind.activation is None:
            return "silu"
        function = self.read(block, kind.activation)
        if self.read.hooks(function) or (name := activation_of(function)) is None:
            raise NotFused(f"the activation is a {type(function).__name__}")
        return name

    def router(self, kind: Mixture) -> tuple[Tensor, int, bool]:
        """Its weight, its top_k, and whether the chosen experts' shares add up to 1."""
        read, normalize = self.read, kind.router.normalize
        router = read(self.block, kind.router.module)
        normalizes = normalize is True or bool(read(router, normalize))
        return read.plain(router, "weight"), read(router, kind.router.top_k), normalizes

    def without_gate(self, qkv: Tensor) -> tuple[Tensor, Tensor | None]:
        """Takes the projections side by side. Any gate comes as (..., heads, head size) factors."""
        if not self.kind.attention.is_gated:
            return qkv, None
        width = 2 * self.heads[0] * self.head_dim
        query, gate = qkv[..., :width].unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        return torch.cat([query.flatten(-2), qkv[..., width:]], -1), gate.sigmoid()

    def angles(self, given: Any) -> tuple[Tensor, Tensor]:
        """The model's, as the ops take them. They turn no neighbours; see `turned`."""
        if self.kind.attention.rope.pairs == "neighbours":
            none = given.new_empty((*given.shape[:2], 0), dtype=self.dtype)
            return none, none
        cos, sin = given
        if cos.dtype != self.dtype:  # OLMo's stay in FP32
            cos, sin = cos.to(self.dtype), sin.to(self.dtype)
        if self.kind.attention.rope.per_pair:
            cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
        return (cos, sin) if self.turns else (torch.ones_like(cos), torch.zeros_like(sin))

    def turned(self, heads: Tensor, angles: Tensor) -> Tensor:
        """heads: (batch, length, heads, head size), after RoPE on neighbours, in FP32."""
        heads = heads.float()
        if self.turns:
            pairs = torch.view_as_complex(heads.unflatten(-1, (-1, 2)))
            heads = torch.view_as_real(pairs * angles[:, :, None]).flatten(-2)
        eps = self.turned_eps
        return heads if eps is None else F.rms_norm(heads, heads.shape[-1:], None, eps)

    def with_blank_keys(self, projected: Tensor) -> Tensor:
        """The ops for RoPE take no queries without a key and a value."""
        is_alone = self.kind.attention.shared_kv == "takes"
        return F.pad(projected, (0, 2 * self.head_dim)) if is_alone else projected

    def normalized_values(self, value: Tensor) -> Tensor:
        """value: (..., head size)."""
        eps = self.value_eps
        return value if eps is None else F.rms_norm(value, value.shape[-1:], None, eps)

    def scaled(self, query: Tensor, cache: Any, options: Any) -> Tensor:
        """query: (batch, heads, length, head size), after RoPE."""
        scale = self.kind.attention.query_scale
        factors = None if scale is None else scale(self.attention, options["position_ids"], cache)
        return query if factors is None else query * factors[:, None, :, None].to(query.dtype)

    def attend(self, qkv: Any, pattern: Pattern, cache: Any, options: Any) -> Tensor:
        """Through any cache. All are (batch, heads, length, head size)."""
        (query, key, value), (visible, causal, window) = qkv, pattern
        (scale, softcap), sinks = self.logits, self.sinks
        if (sharing := self.kind.attention.shared_kv) == "takes":
            key, value = options["shared_kv_states"][self.attention.layer_type]
        elif cache is not None:
            key, value = cache.update(key, value, self.index, kwargs=options)
        if sharing == "gives":
            options["shared_kv_states"][self.attention.layer_type] = key, value
        if isinstance(key, Planned):
            return attend_planned(query, key, value, pattern, scale, softcap, sinks)
        return attend(query, key, value, visible, 0.0, causal, scale, True, softcap, window, sinks)
