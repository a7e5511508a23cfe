"""Each of gguf_files.FAMILIES, from its file to its logits and tokens, on every kind of layer."""

import functools

import pytest
import torch
from gguf_files import FAMILIES, load_exactly, metadata_of, small_model, tensors_of, write
from transformers import AutoModelForCausalLM

from torchqkern.hf import QuantCache, load_gguf, optimize_
from torchqkern.hf.decoder import forward
from torchqkern.hf.decoder.composed import ComposedLayer
from torchqkern.hf.decoder.native import NativeLayer

# Past every window and original context.
TOKENS = torch.randint(2, 256, (2, 18), generator=torch.Generator().manual_seed(0))
CASES = {name: (name, {}) for name in FAMILIES}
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


def forbid_stock_layers(model, monkeypatch):
    monkeypatch.setattr(type(model.model.layers[0]), "forward", None)


@each_case
@pytest.mark.parametrize("kind", [None, NativeLayer, ComposedLayer])
def test_logits_are_the_models_own(case, kind, written, monkeypatch):
    original, path, *_ = written(case)
    expected = original(TOKENS).logits
    monkeypatch.setattr(forward, "kind_for", lambda device: kind)
    model = load_exactly(path, optimize=kind is not None)
    assert all(p.format == "q8_0" for name, p in model.named_parameters() if "q_proj.w" in name)
    if kind is not None:
        forbid_stock_layers(model, monkeypatch)
    assert_close(model(TOKENS).logits, expected)
    assert_close(stepwise(model), expected)


@each_case
@pytest.mark.parametrize("format", ["f32", "q8_0"])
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
    assert all(layer.fused for layer in optimize_(reloaded).layers)
    assert reloaded.model.layers[0].self_attn.q_proj.weight.format == "q8_0"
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
