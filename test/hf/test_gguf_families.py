"""Each of gguf_files.FAMILIES, from its file to its logits and tokens, on every kind of layer."""

import copy
import functools

import pytest
import torch
from gguf_files import FAMILIES, load_exactly, metadata_of, small_model, tensors_of, write
from tiny_models import formats
from transformers import AutoModelForCausalLM

import torchqkern as tq
from torchqkern.hf import QuantCache, TorchqkernConfig, load_gguf, optimize_
from torchqkern.hf._generate import speed_up_generate
from torchqkern.hf.decoder import forward
from torchqkern.hf.decoder.composed import ComposedLayer
from torchqkern.hf.decoder.native import NativeLayer

# Past every window and original context.
TOKENS = torch.randint(2, 256, (2, 18), generator=torch.Generator().manual_seed(0))
CASES = {name: (name, {}) for name in FAMILIES}
CASES["gemma4_shared"] = (
    "gemma4_text",
    {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
    | {"attention_k_eq_v": False},
)
CASES["gemma4_moe"] = (
    "gemma4_text",
    {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"hidden_size_per_layer_input": 0},
)
# The layers that run as transformers has them. Gemma 4's do so only at several tokens.
STOCK = {"gemma4_shared": {2, 3}}
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """case: transformers' model, and its file's path, metadata and tensors."""

    @functools.cache
    def make(case):
        torch.manual_seed(0)
        model = small_model(CASES[case][0], **CASES[case][1])
        metadata, tensors = metadata_of(model), tensors_of(model)
        path = write(tmp_path_factory.mktemp(case) / "model.gguf", metadata, tensors)
        return model, path, metadata, tensors

    return make


@pytest.fixture
def changed(written, tmp_path):
    """The path of a case's file with these keys of its architecture; None removes one."""

    def make(case, keys):
        _, _, metadata, tensors = written(case)
        own = {f"{metadata['general.architecture']}.{key}": value for key, value in keys.items()}
        return write(tmp_path / "changed.gguf", metadata | own, tensors)

    return make


def assert_close(got, expected):
    assert (got - expected).norm() < 1e-4 * expected.norm()


def stepwise(model):
    cache = QuantCache(model.config, "f32", "f32")
    return torch.cat([model(x, cache=cache).logits for x in TOKENS.split([9, 6, 1, 1, 1], 1)], 1)


def stock_layers_of(model, monkeypatch):
    """A set that gains the index of each layer whose class's own forward runs."""
    ran, kind = set(), type(model.model.layers[0])

    def noted(layer, *args, stock=kind.forward, **options):
        ran.add(layer.self_attn.layer_idx)
        return stock(layer, *args, **options)

    monkeypatch.setattr(kind, "forward", noted)
    return ran


@each_case
@pytest.mark.parametrize("kind", [None, NativeLayer, ComposedLayer])
def test_logits_are_the_models_own(case, kind, written, monkeypatch):
    original, path, *_ = written(case)
    expected = original(TOKENS).logits
    monkeypatch.setattr(forward, "kind_for", lambda device: kind)
    model = load_exactly(path, optimize=kind is not None)
    large = [name for name, p in model.named_parameters() if p.numel() > 1024]
    assert {formats(model)[name] for name in large} == {"q8_0"}
    stock = stock_layers_of(model, monkeypatch)
    assert_close(model(TOKENS).logits, expected)
    assert_close(stepwise(model), expected)
    assert kind is None or stock == STOCK.get(case, set())
    stock.clear()
    model(TOKENS[:, :1])
    assert bool(stock) == (kind is None)


@pytest.mark.parametrize(
    ("case", "format"),
    [(case, "f32") for case in CASES]
    + [(case, "q8_0") for case in ("ministral3", "gpt_oss", "gemma4_shared")],
)
def test_a_replayed_step_is_the_stock_one(case, format, written, recordings):
    mask = torch.ones(2, 6, dtype=torch.long)
    mask[0, :2] = 0
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "pad_token_id": 0}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}

    def logits(model):
        cache = QuantCache(model.config, format, format)
        return torch.stack(model.generate(TOKENS[:, :6], cache=cache, **options).logits)

    expected = logits(load_exactly(written(case)[1], optimize=False))
    got = logits(load_exactly(written(case)[1]))
    assert len(recordings) == 1 and recordings.replays >= 3
    assert (got - expected).norm() < (1e-4 if format == "f32" else 3e-3) * expected.norm()


@each_case
def test_it_runs_in_bf16_and_is_saved_quantized(case, written, tmp_path):
    original, path, *_ = written(case)
    model, expected = load_gguf(path), original(TOKENS).logits
    logits = model(TOKENS).logits
    assert (logits - expected).norm(dim=-1).median() < 0.1 * expected.norm(dim=-1).median()
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert {layer.fused for layer in optimize_(reloaded).layers} == {True}
    assert formats(reloaded) == formats(model)
    assert torch.equal(reloaded(TOKENS).logits, logits)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("granite", "rope.scaling.finetuned", False),
        ("granite", "expert_count", 4),
        ("ministral3", "attention.scale", 0.5),
        ("smollm3", "attention.sliding_window", 4),
        ("smollm3", "attention.rope_pattern", [True]),
        ("olmo2", "attention.clamp_kqv", 8.0),
        ("olmo3", "attention.sliding_window_pattern", [True]),
        ("olmo3", "rope.scaling.yarn_log_multiplier", 1.0),
        ("gpt_oss", "rope.freq_base_swa", 100.0),
        ("gpt_oss", "expert_weights_scale", 2.0),
        ("glm4_moe", "expert_gating_func", 1),
        ("glm4_moe", "expert_group_count", 3),
        ("glm4_moe", "leading_dense_block_count", 2),
        ("glm4_moe", "nextn_predict_layers", 2),
        ("glm4_moe", "rope.dimension_sections", [4, 2, 2, 0]),
        ("gemma4_text", "attention.sliding_window_pattern", [True] * 4),
        ("gemma4_text", "attention.head_count_kv", [2, 1, 4, 1]),
        ("gemma4_text", "attention.head_count_kv", [2, 3, 2, 3]),
        ("gemma4_text", "attention.shared_kv_layers", 3),
        ("gemma4_text", "attention.key_length", 16),
        ("gemma4_text", "rope.dimension_count_swa", 8),
        ("gemma4_text", "rope.scaling.factor", 8.0),
        ("llama4_text", "interleave_moe_layer_step", 5),
        ("llama4_text", "expert_weights_norm", True),
        ("gemma4_shared", "feed_forward_length", [96, 96, 128, 128]),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(case, key, value, changed):
    with pytest.raises(ValueError, match=key):
        load_gguf(changed(case, {key: value}))


def test_a_dense_granite_may_have_the_keys_of_a_hybrid_one(written, changed):
    keys = {"expert_count": 0, "expert_shared_feed_forward_length": 96, "ssm.conv_kernel": 4}
    keys |= {"attention.head_count_kv": [2, 2], "rope.scaling.finetuned": True}
    assert_close(
        stepwise(load_exactly(changed("granite", keys))), written("granite")[0](TOKENS).logits
    )


def test_mistral_small_has_neither_yarn_nor_a_temperature(tmp_path):
    original = small_model("mistral", sliding_window=None)
    metadata = {k.replace("llama.", "mistral3."): v for k, v in metadata_of(original).items()}
    metadata["general.architecture"] = "mistral3"
    model = load_exactly(write(tmp_path / "model.gguf", metadata, tensors_of(original)))
    assert_close(stepwise(model), original(TOKENS).logits)


def test_smollm3_by_default_turns_nothing_in_every_fourth_layer(tmp_path):
    original = small_model("smollm3", num_hidden_layers=4, no_rope_layers=None)
    metadata = metadata_of(original) | {"smollm3.attention.rope_pattern": None}
    model = load_exactly(write(tmp_path / "model.gguf", metadata, tensors_of(original)))
    assert model.config.no_rope_layers == [1, 1, 1, 0]
    for each in (model, original):
        each(TOKENS)
        each.model.layers[3].self_attn.use_rope = 1
    assert_close(model(TOKENS).logits, original(TOKENS).logits)


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text"])
def test_experts_in_floating_point_get_the_models_layout(model_type, tmp_path):
    original = small_model(model_type)
    path = write(tmp_path / "model.gguf", metadata_of(original), tensors_of(original, "f16"))
    assert_close(stepwise(load_exactly(path)), original(TOKENS).logits)


def test_glms_drafting_block_is_passed_over_and_its_router_stays_in_fp32(written, tmp_path):
    original, _, metadata, tensors = written("glm4_moe")
    drafting = {k.replace("blk.1.", "blk.2."): v for k, v in tensors.items() if "blk.1." in k}
    drafting["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    keys = {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}
    layers = load_gguf(write(tmp_path / "m.gguf", metadata | keys, tensors | drafting)).model.layers
    assert len(layers) == 2
    expected = original.model.layers[1].mlp.gate.state_dict()
    torch.testing.assert_close(layers[1].mlp.gate.state_dict(), expected, atol=0, rtol=0)


def test_gemma4_passes_over_the_keys_of_layers_that_share(written, tmp_path):
    original, _, metadata, tensors = written("gemma4_shared")
    parts = ("attn_k", "attn_v", "attn_k_norm")
    unused = {f"blk.2.{part}.weight": tensors[f"blk.0.{part}.weight"] for part in parts}
    model = load_exactly(write(tmp_path / "model.gguf", metadata, tensors | unused))
    assert_close(model(TOKENS).logits, original(TOKENS).logits)


def test_gemma4_refuses_other_divisors_of_its_rope(written, tmp_path):
    _, _, metadata, tensors = written("gemma4_text")
    divisors, kind = tensors["rope_freqs.weight"]
    other = {"rope_freqs.weight": (divisors.clamp(max=8), kind)}
    with pytest.raises(ValueError, match=r"rope_freqs\.weight must hold ones"):
        load_gguf(write(tmp_path / "model.gguf", metadata, tensors | other))


@pytest.mark.parametrize("hooked", [0, 2])
def test_a_stock_layer_and_a_fused_one_share_keys(hooked, written):
    original, path, *_ = written("gemma4_shared")
    model = load_exactly(path)
    model.model.layers[hooked].input_layernorm.register_forward_hook(lambda *_: None)
    assert [i for i, layer in enumerate(optimize_(model).layers) if not layer.fused] == [hooked]
    assert_close(stepwise(model), original(TOKENS).logits)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize("kind", [None, NativeLayer, ComposedLayer])
def test_llama4_is_replayed_across_chunks_and_temperatures(
    kind, padding, written, recordings, monkeypatch
):
    monkeypatch.setattr(forward, "kind_for", lambda device: kind)
    original, path, *_ = written("llama4_text")
    original, model = copy.deepcopy(original), load_exactly(path, optimize=kind is not None)
    speed_up_generate(model)
    for each in (original, model):
        attention = each.model.layers[3].self_attn
        attention.floor_scale, attention.attn_scale = 3, 0.7
        each.model.layers[1].feed_forward.router.top_k = 2 if padding else 1
    mask = (torch.arange(6) >= torch.tensor([[padding], [0]])).long()
    options = {"min_new_tokens": 10, "max_new_tokens": 10, "pad_token_id": 0}
    options |= {"attention_mask": mask, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (m.generate(TOKENS[:, :6], **options).logits for m in (model, original))
    assert_close(torch.stack(got), torch.stack(expected))
    assert len(recordings) == 1 and recordings.replays >= 8


def test_a_hook_on_llama4s_experts_still_runs(written):
    original, path, *_ = written("llama4_text")
    model, shapes = load_exactly(path), []
    experts = model.model.layers[1].feed_forward.experts
    experts.register_forward_hook(lambda _, given, result: shapes.append(result.shape))
    assert_close(model(TOKENS).logits, original(TOKENS).logits)
    assert shapes == [(4 * TOKENS.numel(), 64)]


def test_llama4s_experts_are_quantized_from_floats_too(tmp_path):
    model = small_model("llama4_text", num_hidden_layers=2)
    model.save_pretrained(tmp_path)
    experts, x = model.model.layers[1].feed_forward.experts, torch.randn(12, 64)
    x[::2] = 0
    expected = experts(x)
    tq.quantize_(model, "q8_0")
    config = TorchqkernConfig("q8_0")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert experts.down.format == "q8_0" and formats(loaded) == formats(model)
    assert (experts(x) - expected).norm() < 0.03 * expected.norm()
    assert torch.equal(loaded.model.layers[1].feed_forward.experts(x), experts(x))
