"""Small random models, and a writer that stores them as llama.cpp's converter would.

Tensor names come from the `gguf` package's map, and so not from the loader's.
"""

import copy

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from tiny_models import tiny_model
from transformers.convert_slow_tokenizer import bytes_to_unicode

from torchqkern._backends.samples import sample_canonical
from torchqkern._formats import GGML
from torchqkern.hf import load_gguf

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 5}
# transformers' name: GGUF's name, and the options that set this architecture apart.
MODELS = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"head_dim": 32, "sliding_window": 5}),
    "mixtral": ("llama", {"num_local_experts": 4}),
    "phi3": ("phi3", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2_moe": (
        "qwen2moe",
        {"num_experts": 4, "shared_expert_intermediate_size": 64, **_EXPERTS},
    ),
    "qwen3_moe": ("qwen3moe", {"num_experts": 4, "norm_topk_prob": True, **_EXPERTS}),
    "gemma2": ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **_GEMMA}),
    "gemma3_text": ("gemma3", {"num_hidden_layers": 6, **_GEMMA}),
    "granitemoe": (
        "granitemoe",
        {"num_local_experts": 4, "tie_word_embeddings": True, "embedding_multiplier": 3.0}
        | {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.125},
    ),
}
_YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 64.0}
_YARN |= {"original_max_position_embeddings": 8}
_UNSCALED = {"rope_type": "default", "rope_theta": 5e4}
_TEMPERATURE = {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.5}
# Those that test_gguf_families.py alone runs: one in MODELS is in many slow tests.
FAMILIES = {
    "granite": (
        "granite",
        {"mlp_bias": True, "tie_word_embeddings": True, "embedding_multiplier": 3.0}
        | {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.125},
    ),
    "ministral3": ("mistral3", {"head_dim": 32, "rope_parameters": _YARN | _TEMPERATURE}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "olmo2": ("olmo2", {}),
    "olmo3": (
        "olmo2",
        {"num_hidden_layers": 4, "sliding_window": 5}
        | {"rope_parameters": {"full_attention": _YARN, "sliding_attention": _UNSCALED}},
    ),
    "gpt_oss": (
        "gpt-oss",
        {"head_dim": 32, "sliding_window": 5, "rope_parameters": _YARN | {"truncate": False}},
    ),
    "glm4_moe": (
        "glm4moe",
        {"head_dim": 32, "n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 2.5}
        | {"use_qk_norm": True, "attention_bias": True, **_EXPERTS},
    ),
    "gemma4_text": (
        "gemma4",
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 5}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 264},
    ),
    "llama4_text": (
        "llama4",
        {"num_hidden_layers": 4, "head_dim": 32, "attention_chunk_size": 4}
        | {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 128},
    ),
}
_ALL = MODELS | FAMILIES
_INTERLEAVED = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
# By the end of a parameter's name: what the converter calls it, where it does not ask the map.
_UNMAPPED = {
    "sinks": "attn_sinks.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale",
}
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ t", "1 2"]
TOKENS = ["<s>", "<|im_end|>", *bytes_to_unicode().values(), *(m.replace(" ", "") for m in MERGES)]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}assistant: "


def _saved_buffers(model):
    return [(name, x) for name, x in model.named_buffers() if name in model.state_dict()]


def small_model(model_type="llama", **options):
    """A tiny model that fits TOKENS, with the options that its GGUF file must carry."""
    own = {"vocab_size": len(TOKENS), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    own |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": None}
    own |= {"max_position_embeddings": 512, "rms_norm_eps": 1e-3, "attn_implementation": "eager"}
    model = tiny_model(model_type, **own | copy.deepcopy(_ALL[model_type][1]) | options)
    for _, buffer in _saved_buffers(model):
        buffer.add_(torch.randn_like(buffer), alpha=0.2)
    return model


def _rope_metadata(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    metadata = {"rope.freq_base": rope["rope_theta"]}
    if rope["rope_type"] in ("linear", "yarn"):
        metadata |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("yarn", "longrope"):
        metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if "llama_4_scaling_beta" in rope:
        metadata["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        metadata["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    return metadata


def _gemma4_metadata(model):
    c, layers = model.config, model.model.layers
    sliding = [kind == "sliding_attention" for kind in c.layer_types]
    own = {
        "attention.sliding_window_pattern": sliding,
        "attention.head_count_kv": [4 // x.self_attn.num_key_value_groups for x in layers],
        "attention.shared_kv_layers": c.num_kv_shared_layers,
        "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
        "embedding_length_per_layer_input": c.hidden_size_per_layer_input,
        "expert_used_count": c.top_k_experts,
        "rope.freq_base_swa": c.rope_parameters["sliding_attention"]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        own |= {key: layers[-1].self_attn.head_dim, f"{key}_swa": layers[0].self_attn.head_dim}
    return own


def _own_metadata(model, architecture):
    c = model.config
    if architecture == "smollm3":
        return {"attention.rope_pattern": list(map(bool, c.no_rope_layers))}
    if architecture == "llama4":
        return {
            "feed_forward_length": c.intermediate_size_mlp,
            "expert_feed_forward_length": c.intermediate_size,
            "interleave_moe_layer_step": c.interleave_moe_layer_step,
            "attention.sliding_window": c.attention_chunk_size,
        }
    if architecture == "glm4moe":
        return {
            "expert_group_count": c.n_group,
            "expert_group_used_count": c.topk_group,
            "expert_shared_count": c.n_shared_experts,
            "expert_weights_scale": c.routed_scaling_factor,
            "expert_weights_norm": c.norm_topk_prob,
            "expert_gating_func": 2,
            "leading_dense_block_count": c.first_k_dense_replace,
        }
    return _gemma4_metadata(model) if architecture == "gemma4" else {}


def metadata_of(model):
    c, architecture = model.config, _ALL[model.config.model_type][0]
    head_dim = model.model.layers[0].self_attn.head_dim
    rotated = int(head_dim * c.rope_parameters.get("partial_rotary_factor", 1))
    own = {"attention.key_length": head_dim, "attention.value_length": head_dim}
    own |= {"rope.dimension_count": rotated, **_rope_metadata(c)}
    if c.rope_parameters.get("rope_type") == "longrope":
        own["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    special = _own_metadata(model, architecture)
    for key, name in {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.sliding_window": "sliding_window",
        "attention.scale": "attention_multiplier",
        "expert_count": "num_experts" if hasattr(c, "num_experts") else "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }.items():
        if key not in special:
            own[key] = getattr(c, name, None) or None
    own |= special
    metadata = {"general.architecture": architecture}
    metadata |= {f"{architecture}.{key}": value for key, value in own.items()}
    if c.vocab_size == len(TOKENS):
        vocabulary = {"model": "gpt2", "pre": "smollm", "tokens": TOKENS, "merges": MERGES}
        vocabulary |= {"token_type": [3, 3] + [1] * (len(TOKENS) - 2)}
        vocabulary |= {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        metadata["tokenizer.chat_template"] = TEMPLATE
    return metadata


def _stored(weight, format):
    """The bytes of `weight` in `format`; `weight` becomes the values that they hold."""
    kind = Type[format.upper()]
    if format in GGML:
        data = sample_canonical(weight, format)[0].numpy()
    else:
        data = gguf.quantize(weight.numpy(), kind)
    weight.copy_(torch.from_numpy(gguf.dequantize(data, kind).copy()))
    return torch.from_numpy(data), kind


def _named_parts(model):
    """(GGUF's name, a view of the parameter)."""
    architecture = _ALL[model.config.model_type][0]
    number = next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    for name, parameter in [*model.named_parameters(), *_saved_buffers(model)]:
        value, layer = parameter.detach(), "blk." + name.removeprefix("model.layers.").split(".")[0]
        if architecture == "llama4" and ".experts." in name:
            value = value.mT
        if architecture == "gpt-oss" and "experts" in name:
            suffix, value = ("bias", value) if name.endswith("bias") else ("weight", value.mT)
            if "down" in name:
                yield f"{layer}.ffn_down_exps.{suffix}", value
            else:
                yield f"{layer}.ffn_gate_exps.{suffix}", value[:, ::2]
                yield f"{layer}.ffn_up_exps.{suffix}", value[:, 1::2]
        elif own := _UNMAPPED.get(name.split(".")[-1]):
            yield f"{layer}.{own}", value
        elif name.endswith("experts.gate_up_proj"):
            gate, up = value.chunk(2, dim=1)
            yield f"{layer}.ffn_gate_exps.weight", gate
            yield f"{layer}.ffn_up_exps.weight", up
        elif name.endswith("experts.down_proj"):
            yield f"{layer}.ffn_down_exps.weight", value
        else:
            name = name.replace("moe.router.weight", "moe.router.layer.weight")
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), value


def _rope_tensors(model):
    rope, rotary = model.config.rope_parameters, model.model.rotary_emb
    if model.config.model_type == "gemma4_text":
        divisors = torch.where(rotary.full_attention_inv_freq > 0, 1.0, 1e30)
        return {"rope_freqs.weight": (divisors, Type.F32)}
    if rope.get("rope_type") == "llama3":
        unscaled, _ = rotary.compute_default_rope_parameters(model.config)
        return {"rope_freqs.weight": (unscaled / rotary.inv_freq, Type.F32)}
    return {
        f"rope_factors_{length}.weight": (torch.tensor(rope[f"{length}_factor"]), Type.F32)
        for length in ("short", "long")
        if f"{length}_factor" in rope
    }


def tensors_of(model, format="q8_0"):
    """name: (data, type). `format` may be a function of the name. The model is rounded to match."""
    architecture, config = _ALL[model.config.model_type][0], model.config
    heads = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
    tensors = _rope_tensors(model)
    for name, value in _named_parts(model):
        if value.dim() == 1 or "gate_inp" in name or name.endswith(".bias"):
            shift = architecture in ("gemma2", "gemma3") and name.endswith("norm.weight")
            data, kind = (value.squeeze(0) if value.dim() > 1 else value) + shift, Type.F32
        else:
            data, kind = _stored(value, format(name) if callable(format) else format)
        if kind == Type.NVFP4:
            scale = (1 + torch.rand(value.shape[:-2])) / 2**15
            value *= scale[..., None, None]
            tensors[name.replace(".weight", ".scale")] = scale.view(-1), Type.F32
        part = name.split(".")[-2]
        if architecture in _INTERLEAVED and part in heads:
            halves = torch.arange(len(data)).view(getattr(config, heads[part]), 2, -1)
            data = data[torch.stack(halves.unbind(1), dim=-1).flatten()]
        tensors[name] = data, kind
    return tensors


def write(path, metadata, tensors, **options):
    """Keys whose value is None are left out. The options are GGUFWriter's."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            if type(value) is int:  # llama.cpp takes only uint32
                kind = gguf.GGUFValueType["UINT32" if 0 <= value < 2**32 else "INT64"]
            writer.add_key_value(key, value, kind)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data.contiguous().numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def load_exactly(path, **options):
    """In FP32 with float activations, so that the logits have no error beyond rounding."""
    model = load_gguf(path, torch.float32, **options)
    for module in model.modules():
        if hasattr(module, "activations"):
            module.activations = "float"
    return model


def write_model(path, model, format="q8_0", metadata=None, **options):
    return write(path, metadata or metadata_of(model), tensors_of(model, format), **options)
