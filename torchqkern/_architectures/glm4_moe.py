"""GLM-4.5 to 4.7: RoPE on half of each head, and experts that are chosen by sigmoids."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torchqkern._architectures import rope
from torchqkern._architectures.base import Architecture, Options, Shapes, has_bias, main_layers
from torchqkern._architectures.layer import Attention, Called, Layer, Mlp, Norm

if TYPE_CHECKING:
    from torchqkern._gguf.settings import Settings

_NORMED = Attention(query_norm=Norm("q_norm"), key_norm=Norm("k_norm"))
SIGMOID = 2  # llama.cpp's number for this way of routing


def grouped_experts(s: Settings, layers: int, normalizes: bool) -> Options:
    count, used = s.size("expert_count"), s.size("expert_used_count")
    groups = s.get("expert_group_count", int, 0) or 1
    if groups < 0 or count % groups or count < 2 * groups:
        raise s.file.unsupported(
            f"its {count:,} experts must make {groups:,} equal groups (expert_group_count) of two "
            "or more"
        )
    chosen = s.size("expert_group_used_count") if groups > 1 else 1
    if chosen > groups or used > count // groups * chosen:
        raise s.file.inconsistent(
            f"it routes each token to {used:,} of {count:,} experts, in {chosen:,} of {groups:,} "
            "groups"
        )
    dense = s.get("leading_dense_block_count", int, 0)
    if not 0 <= dense < layers:
        raise s.refusal("leading_dense_block_count", f"it must be fewer than the {layers:,} layers")
    width = s.shape(f"blk.{dense}.ffn_down_exps.weight")[-1]
    s.accept("expert_feed_forward_length", 0, width)
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": used,
        "n_group": groups,
        "topk_group": chosen,
        "first_k_dense_replace": dense,
        "moe_intermediate_size": width,
        "n_shared_experts": s.size("expert_shared_count"),
        "routed_scaling_factor": s.get("expert_weights_scale", float, 0.0) or 1.0,
        "norm_topk_prob": s.get("expert_weights_norm", bool, normalizes),
    }


def grouped_expert_keys(config: Any, gating: int) -> Options:
    return {
        "expert_group_count": config.n_group or 1,
        "expert_group_used_count": config.topk_group or 1,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": float(config.routed_scaling_factor),
        "expert_weights_norm": bool(config.norm_topk_prob),
        "expert_gating_func": gating,
        "leading_dense_block_count": config.first_k_dense_replace,
    }


class Glm4Moe(Architecture):
    model_type = folder = "glm4_moe"
    gguf_name = "glm4moe"
    layer_class = "Glm4MoeDecoderLayer"
    tensor_names: ClassVar = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
    rope_base = 1_000_000.0

    def layer(self, module: Any) -> Layer:
        is_dense = self.class_of(module.mlp) == "Glm4MoeMLP"
        return Layer(
            attention=_NORMED if getattr(module.self_attn, "use_qk_norm", False) else Attention(),
            feed_forward=Mlp() if is_dense else Called("the router takes sigmoids and a bias"),
        )

    def options(self, s: Settings) -> Options:
        if s.get("expert_gating_func", int, 0) not in (0, SIGMOID):
            raise s.refusal("expert_gating_func", f"it must be {SIGMOID}, the sigmoid")
        options, layers = super().options(s), main_layers(s)
        return options | {
            **grouped_experts(s, layers, normalizes=True),
            "num_hidden_layers": layers,
            "num_mtp_layers": 0,
            "attention_bias": has_bias(s, "attn"),
            "use_qk_norm": "blk.0.attn_q_norm.weight" in s.file.tensors,
        }

    def rope_width(self, s: Settings) -> int:
        return rope.partial_width(s, self.head_dim(s))

    def rope(self, s: Settings) -> Options:
        return super().rope(s) | rope.fraction(self.rope_width(s), self.head_dim(s))

    def keys(self, config: Any, shapes: Shapes) -> Options:
        return super().keys(config, shapes) | grouped_expert_keys(config, SIGMOID)
