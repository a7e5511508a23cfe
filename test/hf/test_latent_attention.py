"""DeepSeek's GGUF files, and attention over their compressed cache."""

import copy

import pytest
from gguf_files import load_exactly
from hybrid_files import PADDED, assert_close, assert_generate_alike, logits
from latent_files import LATENTS, latent_model, write_latent
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache

import torchqkern as tq
from torchqkern.hf import QuantCache, load_gguf, optimize_

pytestmark = pytest.mark.filterwarnings("error:.*(GGUF|gguf|CUDA graph)")


@pytest.fixture
def pair(tmp_path):
    def make(model_type="deepseek_v3", **options):
        stock = latent_model(model_type)
        return stock, load_exactly(write_latent(tmp_path / "m.gguf", stock, **options))

    return make


def exact_cache(model):
    return QuantCache(model.config, "f32", "f32")


@pytest.mark.parametrize(
    ("model_type", "is_split"), [*((m, True) for m in LATENTS), ("deepseek_v2", False)]
)
def test_a_file_gives_its_models_logits(model_type, is_split, pair, recordings):
    stock, model = pair(model_type, is_split=is_split)
    assert "called as a module, since it is latent attention" in str(optimize_(model))
    for cache in (None, DynamicCache(), exact_cache(model)):
        assert_close(logits(model, cache), logits(stock))
    assert_generate_alike(model, stock, **PADDED)
    assert (len(recordings), recordings.replays) == (1, 4)


def test_a_quantized_cache_holds_one_compressed_head(pair):
    stock, model = pair()
    cache = QuantCache(model.config, "q8_0", "q8_0")
    error = (logits(model, cache) - logits(stock)).norm(dim=-1) / logits(stock).norm(dim=-1)
    assert 0 < error.median() < 0.03  # a token may get other experts
    keys, values = cache.layers[0].keys, cache.layers[0].values
    assert (keys.shape, values.shape, keys.format) == ((2, 1, 10, 72), (2, 1, 10, 64), "q8_0")


@pytest.mark.parametrize("model_type", LATENTS)
def test_with_the_same_experts_q8_0_costs_what_it_does_in_other_families(model_type):
    """Random routers have near ties, and one other expert moves the logits by several percent."""
    model = latent_model(model_type)
    optimize_(model)
    experts, routes = model.model.layers[1].mlp.experts, []
    with experts.register_forward_pre_hook(lambda _, given: routes.append(given[1:])):
        expected = logits(model, exact_cache(model))
    experts.register_forward_pre_hook(lambda _, given: (given[0], *routes.pop(0)))
    error = (logits(model, QuantCache(model.config)) - expected).norm() / expected.norm()
    assert 0 < error < 0.025 and not routes


def test_it_reloads(pair, tmp_path):
    stock, model = pair()
    model.save_pretrained(tmp_path / "saved")
    optimize_(model := AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    assert_close(logits(model, exact_cache(model)), logits(stock))


@pytest.mark.parametrize("change", ["adapter", "quantized", "halves"])
def test_the_cache_gives_the_uncached_logits(change):
    model = latent_model("deepseek_v3")
    optimize_(model)
    if change == "adapter":
        model = get_peft_model(
            model, LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
        ).eval()
    elif change == "quantized":
        tq.quantize_(model, "fp6", head="fp6")
    else:
        model = copy.deepcopy(model)
        model.config.rope_interleave = False
    assert_close(logits(model, exact_cache(model)), logits(model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"expert_weights_norm": True}, "never normalizes"),
        ({"expert_gating_func": 3}, "expert_gating_func"),
        ({"attention__temperature_scale": 0.1}, "temperature_scale"),
        ({"attention__key_length": 64}, "attention.key_length"),
        ({"rope__dimension_count": 40}, "fewer than a key's 40"),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_gguf(write_latent(tmp_path / "m.gguf", latent_model("deepseek_v2"), **changes))
