"""Each key and tensor of a GGUF file is honoured, refused by name, harmless, or warned of."""

import re

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import MODELS, load_exactly, metadata_of, small_model, tensors_of, write

from torchqkern.cli._check import relative_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = torch.arange(3, 33)[None]


@pytest.fixture
def load(tmp_path):
    """The file of a model, with changes. A key that starts with a dot is the architecture's."""

    def load(source, keys, tensors=None):
        prefix = MODELS[source.config.model_type][0]
        keys = {prefix * key.startswith(".") + key: value for key, value in keys.items()}
        extra = {name: (value, Type.F32) for name, value in (tensors or {}).items()}
        parts = metadata_of(source) | keys, tensors_of(source) | extra
        return load_exactly(write(tmp_path / "model.gguf", *parts))

    return load


@torch.no_grad()
def assert_same_logits(loaded, source):
    assert relative_error(loaded(IDS).logits, source(IDS).logits) < 1e-4


def gemma_rope(base=1e6, local=1e4, **scaling):
    full = {"rope_type": "default", "rope_theta": base, **scaling}
    sliding = {"rope_type": "default", "rope_theta": local}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


_LONG = {"max_position_embeddings": 131_072}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 16}
_OLLAMA_YARN = {".rope.scaling.beta_fast": 2.0, ".rope.scaling.beta_slow": 0.125}
_OLLAMA_YARN |= {".rope.scaling.extrapolation_factor": 1.0}
_NO_ROPE = dict.fromkeys([".rope.freq_base", ".rope.scaling.type", ".rope.scaling.factor"])
_OLLAMA_BASES = {".rope.global.freq_base": 500.0, ".rope.local.freq_base": 50.0}
_PATTERN = ".attention.sliding_window_pattern"


@pytest.mark.parametrize(
    ("model_type", "options", "keys"),
    [
        ("gemma3_text", gemma_rope(500.0, 50.0), _NO_ROPE | _OLLAMA_BASES),
        ("gemma3_text", gemma_rope(500.0, 50.0), _OLLAMA_BASES),
        ("gemma3_text", gemma_rope(local=50.0), {".rope.freq_base_swa": 50.0}),
        ("gemma3_text", gemma_rope(rope_type="linear", factor=8.0) | _LONG, _NO_ROPE),
        ("gemma3_text", _LONG, {}),
        ("gemma3_text", gemma_rope(**_YARN, beta_fast=2.0, beta_slow=0.125), _OLLAMA_YARN),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 6}, {_PATTERN: 0}),
        ("gemma3_text", {"rms_norm_eps": 1e-6}, {".attention.layer_norm_rms_epsilon": None}),
        (
            "gemma2",
            {"layer_types": ["full_attention", "sliding_attention"]},
            {_PATTERN: [False, True]},
        ),
        ("qwen3_moe", {"norm_topk_prob": False}, {".norm_top_k_prob": False}),
        ("mixtral", {}, {".attention.head_count": [4, 4], ".expert_used_count": [2, 2]}),
        ("llama", {}, {".feed_forward_length": [96, 96], ".attention.head_count_kv": [2, 2]}),
    ],
)
def test_keys_that_are_honoured(model_type, options, keys, load):
    source = small_model(model_type, **options)
    assert_same_logits(load(source, keys), source)


@pytest.mark.parametrize("model_type", MODELS)
def test_absent_keys_take_the_models_own_defaults(model_type, load):
    source = small_model(model_type)
    absent = [".rope.freq_base", ".rope.dimension_count", ".attention.key_length"]
    assert_same_logits(load(source, dict.fromkeys(absent)), source)


def test_suppressed_tokens_are_never_generated(load):
    source = small_model()
    usual = load(source, {}).generate(IDS, max_new_tokens=1)[0, -1].item()
    loaded = load(source, {"tokenizer.ggml.suppress_tokens": [usual, 9999]})
    assert loaded.generate(IDS, max_new_tokens=1)[0, -1] != usual


@pytest.mark.parametrize("factor", [1.0, 4.0])
@pytest.mark.parametrize("model_type", ["llama", "phi3", "gemma3_text"])
def test_ropes_magnitude_counts_under_any_scaling(model_type, factor, load):
    source = small_model(model_type)
    loaded = load(source, {".rope.scaling.attn_factor": 1.5, ".rope.scaling.factor": factor})
    for name, buffer in source.model.rotary_emb.named_buffers():
        buffer /= 1 if "sliding" in name or "original" in name else factor
    for layer in source.model.layers:
        layer.self_attn.scaling *= 1.5**2
    assert_same_logits(loaded, source)


_HARMLESS = {".vocab_size": 264, ".pooling_type": 3, ".rope.scaling.finetuned": True}
_HARMLESS |= {".attention.causal": True, ".attention.layer_norm_epsilon": 1e-5}
_HARMLESS |= {".expert_group_count": 1, ".expert_gating_func": 1, ".nextn_predict_layers": 0}
_HARMLESS |= {"general.type": "model", "general.sampling.temp": 0.6, "quantize.imatrix.file": "a"}
_MORE_HARMLESS = {
    "llama": {".attention.head_dim": 16, ".tensor_data_layout": "Meta AI original pth"},
    "qwen2": {".use_parallel_residual": True, ".attention.sliding_window": 512},
    "qwen2_moe": {".expert_feed_forward_length": 32, ".expert_shared_feed_forward_length": 64},
    "gemma2": {".rope.freq_base_swa": 1e4},
    "gemma3_text": {".vision.block_count": 27, ".mm.tokens_per_image": 256},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_what_converters_write_beside_the_model_gives_no_warning(model_type, load):
    source = small_model(model_type)
    vision = {"v.patch_embedding.bias": torch.ones(4)} if model_type == "gemma3_text" else {}
    assert_same_logits(load(source, _HARMLESS | _MORE_HARMLESS.get(model_type, {}), vision), source)


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "prism.hadamard.version", 1),
        ("qwen3", "prism.hadamard.tied_output", False),
        ("llama", "adapter.lora.alpha", 16.0),
        ("llama", "general.type", "adapter"),
        ("llama", ".attention.head_count_kv", [2, 1]),
        ("llama", ".feed_forward_length", [96]),
        ("llama", ".attention.value_length", 8),
        ("llama", ".attention.scale", 0.5),
        ("llama", ".attention.clamp_kqv", 8.0),
        ("llama", ".attention.rope_pattern", [True, False]),
        ("llama", ".logit_scale", 2.0),
        ("llama", ".nextn_predict_layers", 1),
        ("llama", ".rope.section_order", "xyzt"),
        ("llama", ".rope.unheard_of", 2.0),
        ("llama", ".rope.global.freq_base", 500.0),
        ("mixtral", ".expert_used_count", [2, 1]),
        ("mixtral", ".expert_group_count", 2),
        ("mixtral", ".expert_gating_func", 2),
        ("mixtral", ".expert_weights_scale", 2.5),
        ("phi3", ".rope.scaling.type", "yarn"),
        ("qwen2", ".attention.sliding_window", 5),
        ("qwen2", ".expert_count", 4),
        ("qwen2_moe", ".expert_weights_norm", True),
        ("qwen3_moe", ".expert_feed_forward_length", 64),
        ("gemma2", ".rope.freq_base_swa", 50.0),
        ("gemma3_text", ".attention.key_length_swa", 16),
        ("gemma3_text", ".rope.dimension_count_swa", 16),
        ("gemma3_text", ".rope.global.freq_base", 500.0),  # beside another rope.freq_base
        ("gemma3_text", _PATTERN, [True]),
        ("granitemoe", ".rope.scaling.finetuned", False),
        ("granitemoe", ".expert_shared_feed_forward_length", 64),
    ],
)
def test_keys_that_are_refused_by_name(model_type, key, value, load):
    with pytest.raises(ValueError, match=re.escape(key)):
        load(small_model(model_type), {key: value})


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("llama", ["blk.0.attn_q.scale"]),
        ("llama", ["rope_factors_long.weight"]),
        ("llama", ["rope_factors_short.weight", "rope_freqs.weight"]),
        ("llama", ["v.patch_embedding.bias"]),
        ("mixtral", ["blk.0.ffn_down_exps.scale"]),
        ("qwen2", ["output.bias"]),
        ("phi3", ["blk.0.attn_qkv.bias"]),
    ],
)
def test_tensors_that_are_refused_by_name(model_type, names, load):
    with pytest.raises(ValueError, match=f"no place for its tensor '{names[0]}'"):
        load(small_model(model_type), {}, dict.fromkeys(names, torch.ones(8)))


@pytest.mark.parametrize(
    "key", [".unheard_of", ".vocab_size_2", "fork.rotation", "qwen2.block_count"]
)
def test_any_other_key_gets_a_warning_that_names_it(key, load):
    with pytest.warns(UserWarning, match=f"have no effect: '.*{key}'") as caught:
        load(small_model(), {key: 3})
    assert len(caught) == 1 and caught[0].filename.endswith("gguf_files.py")
