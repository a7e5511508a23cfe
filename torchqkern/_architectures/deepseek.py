"""DeepSeek-V2 and V3, and the models of their shape: latent attention, and experts in groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures import rope
from torchqkern._architectures.base import Architecture, Options, Shapes, main_layers, size_keys
from torchqkern._architectures.glm4_moe import SIGMOID, grouped_expert_keys, grouped_experts
from torchqkern._architectures.layer import Called, Layer, Mixer, Mlp
from torchqkern._architectures.rope_keys import rope_keys
from torchqkern._architectures.transforms import InFloats, Transform

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_GLM_VOCABULARY = 154_880
_LATENT = Mixer("self_attn", "latent attention", withheld=(), gives_tuple=True)
_MIXTURE = Called("the router scales its weights, and may choose among groups")


def _takes_sigmoids(s: Settings) -> bool:
    """Early files of GLM-4.7-Flash do not say so, and llama.cpp knows them by their sizes."""
    gating = s.get("expert_gating_func", int, 0)
    if gating not in (0, 1, SIGMOID):
        raise s.refusal("expert_gating_func", "it must be 1, the softmax, or 2, the sigmoid")
    is_glm = main_layers(s) in (47, 48) and s.shape("token_embd.weight")[0] == _GLM_VOCABULARY
    return gating == SIGMOID or (gating == 0 and is_glm)


def _latents(s: Settings, turned: int) -> Options:
    """Where the heads' sizes have keys of their own, the usual ones give the cache's."""
    rank = s.size("attention.kv_lora_rank")
    own = "_mla" if s.get("attention.key_length_mla", int, 0) else ""
    key, value = (s.size(f"attention.{part}_length{own}") for part in ("key", "value"))
    if key <= turned:
        raise s.file.inconsistent(
            f"RoPE must turn fewer than a key's {key:,} features, not {turned:,}"
        )
    s.accept("attention.key_length", rank + turned)
    s.accept("attention.value_length", rank)
    has_rank = s.get("attention.q_lora_rank", int, 0)
    return {
        "kv_lora_rank": rank,
        "q_lora_rank": s.size("attention.q_lora_rank") if has_rank else None,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": key - turned,
        "v_head_dim": value,
    }


class DeepseekLike(Architecture):
    gguf_name = "deepseek2"

    def layer(self, module: Any) -> Layer:
        is_dense = self.class_of(module.mlp) in self.sharded
        return Layer(mixer=_LATENT, feed_forward=Mlp() if is_dense else _MIXTURE)

    def transform(self, tensor: str, config: Any) -> Transform:
        """Attention over the latents multiplies by kv_b_proj from both sides, head by head."""
        is_kv_b = tensor in ("attn_kv_b", "attn_k_b", "attn_v_b")
        return InFloats(is_transposed=tensor == "attn_k_b") if is_kv_b else Transform()

    def pieces(self, tensor: str, config: Any) -> dict[str, tuple[int, ...]]:
        if tensor != "attn_kv_b":
            return {}
        heads, rank = config.num_attention_heads, config.kv_lora_rank
        return {
            "attn_k_b": (heads, rank, config.qk_nope_head_dim),
            "attn_v_b": (heads, config.v_head_dim, rank),
        }

    def kv_heads(self, s: Settings) -> int:
        heads = s.size("attention.head_count")
        s.accept("attention.head_count_kv", 1, heads)
        return heads

    def head_dim(self, s: Settings) -> int:
        """To transformers, this is the part of a head that RoPE turns."""
        if (width := s.size("rope.dimension_count")) % 2:
            raise s.refusal("rope.dimension_count", "it must be even")
        return width

    def rope(self, s: Settings) -> Options:
        """The file has a tenth of `mscale_all_dim`, which scales all logits and not the angles."""
        if s.positive("rope.scaling.attn_factor", 1.0) != 1:
            raise s.refusal("rope.scaling.attn_factor", "it must be 1")
        tenth = s.get("rope.scaling.yarn_log_multiplier", float, 0.0)
        parameters = rope.scaling(s, self.head_dim(s), log_multiplier=tenth)
        if tenth and parameters["rope_type"] == "yarn":
            parameters |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * tenth)
            parameters["attention_factor"] = s.positive("rope.scaling.yarn_attn_factor", 1.0)
        return parameters | {"rope_theta": s.positive("rope.freq_base", self.rope_base)}

    def options(self, s: Settings) -> Options:
        options, layers = super().options(s), main_layers(s)
        options |= _latents(s, options.pop("head_dim")) | {"num_hidden_layers": layers}
        if s.get("leading_dense_block_count", int, 0) < layers:
            return options | grouped_experts(s, layers, normalizes=False)
        s.ignore("expert_*")
        return options | {"first_k_dense_replace": layers}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        rank, turned = config.kv_lora_rank, config.qk_rope_head_dim
        tenth = 0.1 * (config.rope_parameters.get("mscale_all_dim") or 0)
        keys = size_keys(config, shapes) | rope_keys(config, turned, log_multiplier=tenth)
        if (
            tenth
            and config.rope_parameters.get("mscale") == config.rope_parameters["mscale_all_dim"]
        ):
            keys["rope.scaling.attn_factor"] = None  # the two cancel, and here that is understood
        return keys | {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + turned,
            "attention.value_length": rank,
            "attention.key_length_mla": config.qk_nope_head_dim + turned,
            "attention.value_length_mla": config.v_head_dim,
        }


class DeepseekV2(DeepseekLike):
    model_type = folder = "deepseek_v2"
    layer_class = "DeepseekV2DecoderLayer"
    latent_class = "DeepseekV2Attention"
    sharded: ClassVar = {"DeepseekV2MLP": Mlp()}

    def takes(self, s: Settings) -> bool:
        return not _takes_sigmoids(s)

    def options(self, s: Settings) -> Options:
        options = super().options(s)
        if options.get("norm_topk_prob"):
            raise s.refusal("expert_weights_norm", "transformers' DeepSeek-V2 never normalizes")
        has_groups = options.get("n_group", 1) > 1
        return options | {"topk_method": "group_limited_greedy" if has_groups else "greedy"}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        keys = super().keys(config, shapes) | grouped_expert_keys(config, gating=1)
        one_group = dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1)
        return keys | one_group if config.topk_method == "greedy" else keys


class DeepseekV3(DeepseekLike):
    model_type = folder = "deepseek_v3"
    layer_class = "DeepseekV3DecoderLayer"
    latent_class = "DeepseekV3Attention"
    sharded: ClassVar = {"DeepseekV3MLP": Mlp()}
    tensor_names: ClassVar = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}

    def takes(self, s: Settings) -> bool:
        return _takes_sigmoids(s)

    def options(self, s: Settings) -> Options:
        return super().options(s) | {"num_mtp_layers": 0}

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | grouped_expert_keys(config, SIGMOID)
