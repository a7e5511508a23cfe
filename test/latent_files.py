"""Small models with latent attention, and their files as llama.cpp's converter writes them."""

import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import _stored, write
from hybrid_files import NAMES, name_in_file
from tiny_models import tiny_model

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
}
_SIZES = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": None, "v_head_dim": 16}
_SIZES |= {"kv_lora_rank": 64, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32, "eos_token_id": None}
_SIZES |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIZES |= {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
LATENTS = {
    "deepseek_v2": {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {"q_lora_rank": 32},
}
_NAMES = NAMES | {
    "post_attention_layernorm": "ffn_norm",
    "q_a_proj": "attn_q_a",
    "q_a_layernorm": "attn_q_a_norm",
    "q_b_proj": "attn_q_b",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "kv_a_layernorm": "attn_kv_a_norm",
    "kv_b_proj": "attn_kv_b",
    "e_score_correction_bias": "exp_probs_b",
    **{f"shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}


def latent_model(model_type):
    rope = _YARN | {"original_max_position_embeddings": 64}
    options = _SIZES | LATENTS[model_type] | {"attn_implementation": "eager"}
    model = tiny_model(model_type, rope_parameters=rope, **options)
    if model_type == "deepseek_v3":
        model.model.layers[1].mlp.gate.e_score_correction_bias.normal_(std=0.3)
    return model


def _metadata(c, is_split):
    sizes = {"key_length": 40, "value_length": 16, "head_count_kv": 2}
    if is_split:
        sizes = {"key_length_mla": 40, "value_length_mla": 16, "head_count_kv": 1}
        sizes |= {"key_length": 72, "value_length": 64}
    sizes |= {"head_count": 2, "kv_lora_rank": 64, "q_lora_rank": c.q_lora_rank}
    own = {f"attention.{key}": value for key, value in sizes.items()}
    own |= {"attention.layer_norm_rms_epsilon": c.rms_norm_eps, "rope.dimension_count": 8}
    own |= {"block_count": 2, "context_length": 256, "embedding_length": 64}
    own |= {"feed_forward_length": 96, "leading_dense_block_count": 1, "expert_count": 6}
    own |= {"expert_used_count": 2, "expert_group_count": 2, "expert_group_used_count": 1}
    own |= {"expert_shared_count": c.n_shared_experts, "expert_weights_scale": 1.5}
    if c.model_type == "deepseek_v3":
        own |= {"expert_gating_func": 2, "expert_weights_norm": True}
    yarn = {
        "type": "yarn",
        "factor": 4.0,
        "original_context_length": 64,
        "yarn_log_multiplier": 0.07,
    }
    return own | {f"rope.scaling.{key}": value for key, value in yarn.items()}


def write_latent(path, model, is_split=True, **changes):
    """With matrices in q8_0, and the model rounded to match. Early files have kv_b whole."""
    tensors = {}
    for parameter, value in model.state_dict().items():
        name, tensor = name_in_file(parameter, _NAMES)
        parts = {name: value}
        if tensor == "attn_kv_b" and is_split:
            keys, values = value.view(2, 48, 64).split([32, 16], 1)
            parts = {name.replace("kv", "k"): keys.mT, name.replace("kv", "v"): values}
        for key, part in parts.items():
            data, is_float = part.clone(memory_format=torch.contiguous_format), part.dim() == 1
            tensors[key] = (
                (data, Type.F32) if is_float or "gate_inp" in key else _stored(data, "q8_0")
            )
            part.copy_(data)
    own = _metadata(model.config, is_split) | {k.replace("__", "."): v for k, v in changes.items()}
    metadata = {f"deepseek2.{key}": value for key, value in own.items()}
    return write(path, metadata | {"general.architecture": "deepseek2"}, tensors)
