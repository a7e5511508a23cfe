"""What a decoder layer computes, and where transformers' module keeps each weight and setting.

    x += residual_scale * after_attention(attention(before_attention(x)))
    x += residual_scale * after_feed_forward(feed_forward(before_feed_forward(x)))

A `Name` is that of an attribute, a parameter or a child. A part's `module` is a child of the module
that holds the part, and its other names are attributes of that child. Settings are named and not
copied, since a user may change them on the module at any time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

Name = str


@dataclass(frozen=True)
class Norm:
    """x / rms(x) * (offset + weight), over the last dimension."""

    module: Name
    eps: Name = "variance_epsilon"
    offset: int = 0


@dataclass(frozen=True)
class Rope:
    """Turns each head's first features, as many as the model's (cos, sin) have."""

    # Feature i turns with feature i + width / 2; or 2i with 2i + 1, by the model's complex numbers.
    pairs: Literal["halves", "neighbours"] = "halves"
    per_pair: bool = False  # (cos, sin) have a value for each pair, and not for each feature
    is_used: Name | None = None  # of the attention module, where some layers turn nothing
    norm: Norm | None = None  # after turning neighbours: of each query and key, with no weight


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention. The mask that the model passes in holds its window."""

    module: Name = "self_attn"
    projections: tuple[Name, ...] = ("q_proj", "k_proj", "v_proj")  # or one, of all their rows
    output: Name = "o_proj"
    query_norm: Norm | None = None  # of each head, before RoPE
    key_norm: Norm | None = None
    value_norm: Norm | None = None  # of each head, with no weight
    norms_span_heads: bool = False  # those of queries and keys are each over all heads at once
    rope: Rope = Rope()
    # Given the module, the positions and the cache, a factor for each token's query, if any.
    query_scale: Callable[[Any, Tensor, Any], Tensor | None] | None = None
    sinks: Name | None = None  # a logit for each head, which only joins the softmax's sum
    index: Name = "layer_idx"  # in the cache
    head_dim: Name = "head_dim"
    scale: Name = "scaling"
    softcap: Name | None = None
    dropout: Name | None = "attention_dropout"
    # Each query head's rows are followed by as many more, whose sigmoid scales the head's output.
    is_gated: bool = False
    # Through the call's shared_kv_states, by its `layer_type`. One that takes has only queries.
    shared_kv: Literal["gives", "takes"] | None = None


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))."""

    module: Name = "mlp"
    projections: tuple[Name, ...] = ("gate_proj", "up_proj")  # or one, with the gate's rows first
    down: Name = "down_proj"
    activation: Name | None = "act_fn"  # None where the code itself calls SiLU


@dataclass(frozen=True)
class Router:
    """The `top_k` largest of softmax(weight @ x), which `normalize` makes add up to 1."""

    module: Name = "gate"
    top_k: Name = "top_k"
    normalize: Name | Literal[True] = True


@dataclass(frozen=True)
class Mixture:
    """The routed experts' weighted sum, plus sigmoid(shared_gate(x)) * shared(x)."""

    module: Name = "mlp"
    router: Router = Router()
    experts: Name = "experts"
    shared: Mlp | None = None
    shared_gate: Name | None = None
    jitter: Name | None = None  # noise on the input, in training mode


@dataclass(frozen=True)
class Called:
    """A feed-forward block that no fused op computes, and that is called as the module it is."""

    reason: str  # completes "called as modules, since"
    module: Name = "mlp"
    gives_tuple: bool = False  # whose first item is the output
    # In its place, for a block that is no one module. It gets the layer's children, and x.
    run: Callable[[Mapping[str, Any], Tensor], Tensor] | None = None


@dataclass(frozen=True)
class DeltaRule:
    """gated_delta's weights. Its queries, keys and values are what the convolution gives."""

    state_shape: tuple[Name, Name, Name] = ("num_v_heads", "head_k_dim", "head_v_dim")
    log_rate: Name = "A_log"
    step_bias: Name = "dt_bias"
    norm: Norm = Norm("norm")


@dataclass(frozen=True)
class Recurrence:
    """output(rule(causal_conv(first projection), other projections)), with or without the rule."""

    projections: tuple[Name, ...]  # after the first: the rule's gate, write and step
    convolution: Name
    activation: Name | None = None  # a string, for what follows the convolution
    is_gated: bool = False
    rule: DeltaRule | None = None
    output: Name = "out_proj"
    index: Name = "layer_idx"  # in the cache


@dataclass(frozen=True)
class Mixer:
    """What a layer has in place of `Attention`. As a module, it gets the layer's arguments."""

    module: Name
    what: Recurrence | str  # a string completes "called as a module, since it is"
    withheld: tuple[str, ...] = ("position_embeddings", "position_ids")  # of those arguments
    gives_tuple: bool = False  # whose first item is the output


@dataclass(frozen=True)
class Layer:
    before_attention: Norm | None = Norm("input_layernorm")
    attention: Attention = Attention()
    after_attention: Norm | None = None
    before_feed_forward: Norm | None = Norm("post_attention_layernorm")
    feed_forward: Mlp | Mixture | Called = Mlp()
    after_feed_forward: Norm | None = None
    residual_scale: Name | None = None
    dropouts: tuple[Name, ...] = ()  # nn.Dropout children, on what is added to x
    mixer: Mixer | None = None  # then `attention` says nothing
    # What the layer does last, given its module, x, and its other arguments. It may write to x.
    finish: Callable[..., Tensor] | None = None


# What transformers' ACT2FN makes, by module and class, under moe_ffn's names.
_ACTIVATIONS = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
}


def activation_of(module: object) -> str | None:
    """What the module that `Mlp.activation` names computes, if it is known."""
    return _ACTIVATIONS.get((type(module).__module__, type(module).__qualname__))
