"""What a family's file states. The defaults are those of a Llama-like decoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures import rope
from torchqkern._architectures.layer import Attention, Layer, Mlp
from torchqkern._architectures.rope_keys import rope_keys
from torchqkern._architectures.transforms import Share, Transform

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

Options = dict[str, Any]
Shapes = Mapping[str, tuple[int, ...]]  # by a tensor's name in the file

_MAX_LAYERS = 1024
# Values at which a key that the family does not read changes nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "attention.rope_pattern": [True],
    "embedding_scale": [0, 1],
    "expert_count": [0],
    "expert_gating_func": [0, 1],  # none, and softmax
    "expert_group_count": [0, 1],
    "expert_group_used_count": [0, 1],
    "expert_used_count": [0],
    "expert_weights_scale": [0, 1],
    "logit_scale": [0, 1],
    "nextn_predict_layers": [0],
    "residual_scale": [0, 1],
    "rope.dimension_sections": [0],
    "rope.section_order": ["tyxz"],
    "swiglu_clamp_exp": [0],
    "swiglu_clamp_shexp": [0],
    "tensor_data_layout": ["Meta AI original pth"],
}


class Architecture:
    """One `model_type` of transformers. Each subclass in this folder is found by itself."""

    model_type: ClassVar[str]
    folder: ClassVar[str]  # of transformers.models, whose modeling file has the classes named here
    layer_class: ClassVar[str]
    latent_class: ClassVar[str | None] = None  # an attention module of DeepSeek's kind
    # The classes that run on a share of their heads or features, with one all-reduce. Any other
    # quantized layer gathers its output, which is right for any code that calls it.
    sharded: ClassVar[Mapping[str, Attention | Mlp]] = {}

    gguf_name: ClassVar[str]
    also_saves: ClassVar[str | None] = None  # a model_type that such a file does not load as
    # Parts of parameters' names, and what the `gguf` package's map knows them as.
    renamed: ClassVar[Mapping[str, str]] = {}
    # By a parameter's path, within its layer if it has one: whole names that the map cannot give.
    tensor_names: ClassVar[Mapping[str, str]] = {}
    unused_tensors: ClassVar[tuple[str, ...]] = ()  # how they start; they change no logit
    # For a file that lacks the key.
    rope_base: ClassVar[float] = 10_000.0
    norm_eps: ClassVar[float | None] = None  # the key is required

    def obstacle(self, module: Any) -> str | None:
        """Why no `Layer` describes this module of `layer_class`, which then runs as it is.

        It completes "not fused, since", and is asked at every call, so it must be quick.
        """
        return None

    def layer(self, module: Any) -> Layer:
        """Describes a module of `layer_class` that has no obstacle."""
        return Layer()

    def embed(self, decoder: Any, tokens: Any) -> Any:
        """The input of the first of `decoder`'s layers."""
        return decoder.embed_tokens(tokens)

    def angles(self, decoder: Any, x: Any, positions: Any) -> list[Any]:
        """Each layer's position_embeddings."""
        return [decoder.rotary_emb(x, positions)] * len(decoder.layers)

    def class_of(self, module: object) -> str | None:
        """The name of its class, if that is one of this model's own. A subclass is not."""
        kind = type(module)
        is_own = kind.__module__ == f"transformers.models.{self.folder}.modeling_{self.folder}"
        return kind.__qualname__ if is_own else None

    def takes(self, s: Settings) -> bool:
        """Chooses among those that share a `gguf_name`."""
        return True

    def transform(self, tensor: str, config: Any) -> Transform:
        """For a tensor named as in the file, without its layer and suffix: `attn_q`."""
        return Transform()

    def shares(self, tensor: str, config: Any) -> list[Share]:
        """The larger tensors that may hold its rows, in a file that lacks it."""
        return []

    def pieces(self, tensor: str, config: Any) -> dict[str, tuple[int, ...]]:
        """The shapes of the stacks into which a file that lacks it has cut each head's rows."""
        return {}

    def options(self, s: Settings) -> Options:
        """The arguments of the model's config. A key that this leaves unread is reported."""
        layers = s.size("block_count")
        if layers > _MAX_LAYERS:
            raise s.refusal("block_count", f"it must be at most {_MAX_LAYERS:,}")
        if not s.get("attention.causal", bool, True):
            raise s.refusal("attention.causal", "attention must be causal, and not bidirectional")
        heads, head_dim = s.size("attention.head_count"), self.head_dim(s)
        kv_heads = self.kv_heads(s)
        if heads % kv_heads:
            raise s.file.inconsistent(
                f"its {heads} heads are no multiple of its {kv_heads} KV heads"
            )
        default_eps = [] if self.norm_eps is None else [self.norm_eps]
        options = {
            "vocab_size": s.shape("token_embd.weight")[0],
            "hidden_size": s.size("embedding_length"),
            "intermediate_size": self.mlp_width(s),
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "max_position_embeddings": s.size("context_length"),
            "rms_norm_eps": s.get("attention.layer_norm_rms_epsilon", float, *default_eps),
            "rope_parameters": self.rope(s),
            "tie_word_embeddings": "output.weight" not in s.file.tensors,
        }
        for key, values in _NEUTRAL.items():
            s.accept(key, *values)
        for key in ("head_dim", "value_length", "key_length_swa", "value_length_swa"):
            s.accept(f"attention.{key}", head_dim)
        s.accept("rope.dimension_count_swa", self.rope_width(s))
        # The embedding gives the vocabulary's size, no norm is a LayerNorm, and nothing is pooled.
        s.ignore("vocab_size", "attention.layer_norm_epsilon", "pooling_type", "classifier.*")
        return options

    def kv_heads(self, s: Settings) -> int:
        return s.size("attention.head_count_kv", s.size("attention.head_count"))

    def mlp_width(self, s: Settings) -> int:
        return s.size("feed_forward_length")

    def first_attention(self, s: Settings) -> int:
        """The first layer that has any."""
        return 0

    def head_dim(self, s: Settings) -> int:
        output = f"blk.{self.first_attention(s)}.attn_output.weight"
        heads, width = s.size("attention.head_count"), s.shape(output)[-1]
        size = s.size("attention.key_length", max(width // heads, 1))
        if heads * size != width or size % 2:
            raise s.file.inconsistent(
                f"{heads:,} heads of an even size must make the {width:,} columns of "
                f"{output}, and it gives their size as {size:,}"
            )
        return size

    def rope_width(self, s: Settings) -> int:
        """How many features of each head RoPE turns."""
        head_dim = self.head_dim(s)
        if s.size("rope.dimension_count", head_dim) != head_dim:
            raise s.refusal("rope.dimension_count", f"it must be the size of a head, {head_dim}")
        return head_dim

    def rope(self, s: Settings) -> Options:
        base = s.positive("rope.freq_base", self.rope_base)
        return {"rope_theta": base, **rope.scaling(s, self.rope_width(s))}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        """The inverse of `options`: a file's keys, and as Tensors what it holds of RoPE.

        None is left out. Whoever writes them checks that `options` gives the config back.
        """
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        return {
            **size_keys(config, shapes),
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            **self.rope_keys(config, head_dim),
        }

    def rope_keys(self, config: Any, head_dim: int) -> Options:
        return rope_keys(config, head_dim)


def size_keys(config: Any, shapes: Shapes) -> Options:
    def first(tensor: str) -> tuple[int, ...] | None:
        return next((x for name, x in shapes.items() if name.endswith(f".{tensor}.weight")), None)

    dense, experts = first("ffn_down"), first("ffn_down_exps")
    eps = config.rms_norm_eps if hasattr(config, "rms_norm_eps") else config.norm_eps
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": (dense or first("ffn_down_shexp") or experts or [0])[-1],
        "vocab_size": shapes["token_embd.weight"][0],
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": float(eps),
        "expert_count": experts and experts[0],
        "expert_used_count": experts and getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": experts and experts[-1],
    }


def window_keys(config: Any, period: int, kind: str = "sliding_attention") -> Options:
    """The inverse of `layer_types`. Older builds of llama.cpp know only the family's `period`."""
    sliding = [each == kind for each in config.layer_types]
    is_usual = sliding == [(layer + 1) % period != 0 for layer in range(len(sliding))]
    return {
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attention.sliding_window_pattern": None if is_usual else sliding,
    }


def has_bias(s: Settings, part: str) -> bool:
    """In any layer's `attn` or `ffn`. Those that the file lacks are then zero."""
    return any(f".{part}_" in name and name.endswith(".bias") for name in s.file.tensors)


def window(s: Settings, default: int = 0) -> int | None:
    key = "attention.sliding_window"
    return s.size(key, default) if s.get(key, int, default) else None


def layer_types(s: Settings, window: int | None, period: int) -> list[str]:
    """Unless the file says which, the last layer of each `period` sees past the window."""
    key = "attention.sliding_window_pattern"
    if s.is_list(key):
        sliding = s.per_layer(key)
    else:
        period = s.get(key, int, period)  # with 0, every layer slides
        sliding = [period == 0 or (i + 1) % period != 0 for i in range(s.size("block_count"))]
    return ["sliding_attention" if window and each else "full_attention" for each in sliding]


def main_layers(s: Settings) -> int:
    """Without the last blocks, which only draft tokens, and whose tensors this accounts for."""
    blocks, drafting = s.size("block_count"), s.get("nextn_predict_layers", int, 0)
    if not 0 <= drafting < blocks:
        raise s.refusal("nextn_predict_layers", f"it must be fewer than the {blocks:,} blocks")
    starts = tuple(f"blk.{layer}." for layer in range(blocks - drafting, blocks))
    s.used_tensors.update(name for name in s.file.tensors if name.startswith(starts))
    return blocks - drafting


def routing(s: Settings, count_option: str, normalizes: bool = True, first: int = 0) -> Options:
    """`first` is the first layer with experts."""
    count, used = s.size("expert_count"), s.size("expert_used_count")
    if used > count:
        raise s.file.inconsistent(f"it routes each token to {used} of {count} experts")
    s.accept("expert_weights_norm", normalizes)
    s.accept("expert_feed_forward_length", 0, s.shape(f"blk.{first}.ffn_down_exps.weight")[-1])
    return {count_option: count, "num_experts_per_tok": used}
