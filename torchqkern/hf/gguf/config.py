"""Makes a transformers config of a GGUF file's metadata, read as llama.cpp reads it."""

from collections.abc import Callable
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from torchqkern._gguf import GgufFile
from torchqkern.hf.gguf.rope import rope_parameters
from torchqkern.hf.gguf.settings import Settings
from torchqkern.hf.gguf.tokenizer import special_ids

Options = dict[str, Any]


def _common(s: Settings) -> Options:
    file, layers = s.file, s.size("block_count")
    if f"blk.{layers - 1}.attn_norm.weight" not in file.tensors or layers > len(file.tensors):
        raise file.inconsistent(f"it claims {layers:,} layers, and lacks the tensors of the last")
    heads = s.size("attention.head_count")
    kv_heads = s.size("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise file.inconsistent(f"its {heads} heads are no multiple of its {kv_heads} KV heads")
    vocabulary = s.shape("token_embd.weight")[0]
    return {
        "vocab_size": vocabulary,
        "hidden_size": s.size("embedding_length"),
        "intermediate_size": s.size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": s.head_dim(),
        "max_position_embeddings": s.size("context_length"),
        "rms_norm_eps": s.get("attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope_parameters(s),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **special_ids(file, vocabulary),
    }


def _has_bias(s: Settings, part: str) -> bool:
    return any(f".{part}_" in name and name.endswith(".bias") for name in s.file.tensors)


def _experts(s: Settings, count_key: str) -> Options:
    count, used = s.size("expert_count"), s.size("expert_used_count")
    if used > count:
        raise s.file.inconsistent(f"it routes each token to {used} of {count} experts")
    return {count_key: count, "num_experts_per_tok": used}


def _window(s: Settings, default: int = 0) -> int | None:
    return s.get("attention.sliding_window", int, default) or None


def _llama(s: Settings) -> Options:
    """Mistral and Mixtral files have this architecture too."""
    if s.get("expert_count", int, 0):
        experts = _experts(s, "num_local_experts")
        return {"model_type": "mixtral", "sliding_window": _window(s), **experts}
    if _window(s):
        return {"model_type": "mistral", "sliding_window": _window(s)}
    biases = {"attention_bias": _has_bias(s, "attn"), "mlp_bias": _has_bias(s, "ffn")}
    return {"model_type": "llama", **biases}


def _phi3(s: Settings) -> Options:
    original = s.size("rope.scaling.original_context_length", s.size("context_length"))
    options = {"sliding_window": _window(s), "original_max_position_embeddings": original}
    return {"model_type": "phi3", **options}


def _qwen2(s: Settings) -> Options:
    return {"model_type": "qwen2"}


def _qwen3(s: Settings) -> Options:
    return {"model_type": "qwen3", "attention_bias": _has_bias(s, "attn")}


def _qwen_experts(s: Settings) -> Options:
    """Early files lack the keys for the experts' widths, so these come from the tensors."""
    width = s.shape("blk.0.ffn_down_exps.weight")[-1]
    return {"moe_intermediate_size": width, **_experts(s, "num_experts")}


def _qwen2_moe(s: Settings) -> Options:
    shared = {"shared_expert_intermediate_size": s.shape("blk.0.ffn_down_shexp.weight")[-1]}
    return {"model_type": "qwen2_moe", "norm_topk_prob": False, **shared, **_qwen_experts(s)}


def _qwen3_moe(s: Settings) -> Options:
    return _qwen3(s) | {"model_type": "qwen3_moe", "norm_topk_prob": True, **_qwen_experts(s)}


def _gemma(s: Settings, window: int | None, period: int, layers_of_27b: int) -> Options:
    layers, key = s.size("block_count"), "attention.sliding_window_pattern"
    if isinstance(s.file.metadata.get(f"{s.architecture}.{key}"), list):
        sliding = s.get(key, list)
    else:
        period = s.size(key, period)
        sliding = [(layer + 1) % period != 0 for layer in range(layers)]
    # The file does not hold the scale of the logits, which only the 27B models set apart.
    width = s.size("embedding_length") // s.size("attention.head_count")
    return {
        "query_pre_attn_scalar": width if layers == layers_of_27b else s.head_dim(),
        "sliding_window": window or s.size("context_length"),
        "layer_types": ["sliding_attention" if window and x else "full_attention" for x in sliding],
    }


def _gemma2(s: Settings) -> Options:
    return _gemma(s, _window(s, 4096), period=2, layers_of_27b=46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": s.get("attn_logit_softcapping", float, 50.0) or None,
        "final_logit_softcapping": s.get("final_logit_softcapping", float, 30.0) or None,
    }


def _gemma3(s: Settings) -> Options:
    local = {"rope_type": "default", "rope_theta": s.positive("rope.freq_base_swa", 10000.0)}
    return _gemma(s, _window(s), period=6, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "final_logit_softcapping": s.get("final_logit_softcapping", float, 0.0) or None,
        "rope_parameters": {"full_attention": rope_parameters(s), "sliding_attention": local},
    }


def _granite_moe(s: Settings) -> Options:
    return _experts(s, "num_local_experts") | {
        "model_type": "granitemoe",
        "attention_bias": _has_bias(s, "attn"),
        "logits_scaling": s.positive("logit_scale", 1.0),
        "embedding_multiplier": s.get("embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": s.get("residual_scale", float, 0.0) or 1.0,
        "attention_multiplier": s.get("attention.scale", float, 0.0) or s.head_dim() ** -0.5,
    }


ARCHITECTURES: dict[str, Callable[[Settings], Options]] = {
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen2moe": _qwen2_moe,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "granitemoe": _granite_moe,
}


def make_config(file: GgufFile) -> PreTrainedConfig:
    settings = Settings(file)
    if settings.architecture not in ARCHITECTURES:
        raise ValueError(
            f"{file.path} has the architecture {settings.architecture!r:.60}; "
            f"{', '.join(ARCHITECTURES)} can be loaded"
        )
    if not settings.get("attention.causal", bool, True):
        raise ValueError(f"{file.path} has bidirectional attention; causal models can be loaded")
    options = _common(settings) | ARCHITECTURES[settings.architecture](settings)
    try:
        return AutoConfig.for_model(**options)
    except (StrictDataclassError, ValueError) as error:
        raise file.inconsistent(" ".join(str(error).split())) from error
