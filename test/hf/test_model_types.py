"""quantize_ on transformers' own model types, at a tiny size, against their dequantized copies.

By default it takes those that read a weight without calling its layer, or have layers of their own.
With TORCHQKERN_ALL_MODELS=1 it takes every type of these tasks that runs at that size.
"""

import copy
import gc
import os
import re
import warnings

import pytest
import torch
import transformers
from support import relative_error
from transformers.models.auto import modeling_auto

import torchqkern as tq

TASKS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
EVERY_TYPE = bool(os.environ.get("TORCHQKERN_ALL_MODELS"))
CHOSEN = ["mamba", "mobilebert"]
# By a pattern of the names that configs give a size.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": 128,
    r"hidden_size|d_model|n_embd|embed(ding)?_(dim|size)|emb_dim|dim|word_embed_proj_dim": 64,
    r"attention_hidden_size|lru_width|mamba_d_ssm|(true_)?hidden_dim": 64,
    r"\w*intermediate_size\w*|\w*ffn_(hidden_size|dim)|d_ff|dff|d_inner|n_inner": 64,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers": 2,
    r"(num|n)_(attention_|key_value_|kv_)?heads?|\w*coder_attention_heads": 2,
    r"head_dim|d_kv|d_head|kv_channels|\w+_lora_rank|hidden_size_per_layer_input": 32,
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk)|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"rotary_dim|(mamba_)?(d_state|chunk_size)|state_size": 16,
    r"mamba_(n|num)_heads|linear_num_(key|value)_heads": 4,
    r"mamba_d_head|mamba_head_dim": 32,
    r"mamba_n_groups|n_groups": 1,
    r"image_size": 64,
}
UNSET = (
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
    "vocab_size",
)
_GEMMA4 = {"per_layer_config": None, "global_head_dim": 32}
OPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": None,
        "intermediate_size": 64,
    },
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlstm": {"use_cache": False},
    "zamba": {"layers_block_type": ["hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 64, "kv_channels": 64},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
}


def shrunk(settings):
    """The options that make a config with these settings tiny."""
    options = {}
    for key, value in settings.items():
        size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("config"):
            options[key] = value | shrunk(value)
        elif size and ((type(value) is int and value > 0) or (value is None and key in UNSET)):
            options[key] = size
        elif re.search("_token_(id|index)$", key) and type(value) is int and value > 2:
            options[key] = 2
        elif re.search("layer_types|layers_block_type", key) and isinstance(value, list) and value:
            options[key] = [value[0], next((x for x in value if x != value[0]), value[0])]
    return options


def tiny(task, model_type):
    """The model, and inputs for it."""
    make, default = transformers.AutoConfig.for_model, transformers.AutoConfig.for_model(model_type)
    options = shrunk(default.to_dict()) | OPTIONS.get(model_type, {})
    if "qk_rope_head_dim" in default.to_dict():
        options.pop("head_dim", None)
    config, auto = make(model_type, **options), getattr(transformers, f"AutoModelFor{task}")
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 1e7:
            raise ValueError("it is still large")
    ids = torch.arange(3, 19).view(2, 8)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if task == "Seq2SeqLM" else {})
    if task == "ImageClassification":
        inputs = {"pixel_values": torch.randn(2, 3, 64, 64)}
    return auto.from_config(config, dtype=torch.float32).eval(), inputs


def cases():
    tasks = {name: task for task, names in reversed(TASKS.items()) for name in names}
    return [(tasks[name], name) for name in (sorted(tasks) if EVERY_TYPE else CHOSEN)]


@pytest.fixture(autouse=EVERY_TYPE)
def _short_searches():
    """quantize_ asks the garbage collector about every model class that has been imported."""
    gc.collect()
    gc.freeze()


@torch.no_grad()
@pytest.mark.parametrize(("task", "model_type"), cases())
def test_a_model_computes_with_the_quantized_values(task, model_type, record_property):
    try:
        model, inputs = tiny(task, model_type)
        original = model(**inputs).logits
        assert original.isfinite().all() and original.abs().max() > 1e-20
    except Exception as error:
        if not EVERY_TYPE:
            raise
        pytest.skip(f"the float model does not run at this size: {error}"[:150])
    shapes = {name: p.shape for name, p in model.named_parameters()}
    report = tq.quantize_(model, "fp6_e2m3")
    assert any(layer.format for layer in report.layers)
    for module in model.modules():
        if isinstance(module, tq.nn.QuantLinear):
            module.activations = "float"
    plain = tq.dequantize_(copy.deepcopy(model))
    assert {name: p.shape for name, p in plain.named_parameters()} == shapes
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = model(**inputs).logits
    slow = {str(w.message).split()[0] for w in caught if "no quantized kernel" in str(w.message)}
    record_property("dequantizing", sorted(slow))
    assert relative_error(got, plain(**inputs).logits) < 1e-3
    assert relative_error(got, original) < 0.3
