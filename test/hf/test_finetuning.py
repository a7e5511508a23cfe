"""Adapters on a GGUF model, against the same on the float model that the file was written from."""

import copy
import re
import warnings
from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
from gguf_files import load_exactly, small_model, write_model
from hybrid_files import HYBRIDS, hybrid_model, write_hybrid
from support import assert_same, relative_error
from tiny_models import formats, logits

import torchqkern as tq
from torchqkern._formats.table import FORMATS
from torchqkern._weights import adapted

pytestmark = pytest.mark.filterwarnings(r"ignore::UserWarning:(?!torchqkern)")
on_the_codes = pytest.mark.filterwarnings("error:.*no quantized kernel")
reads_the_weight = pytest.mark.filterwarnings("ignore:.*no quantized kernel")

IDS = torch.arange(3, 19).view(2, 8)
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
DORA = {"use_dora": True}
CASES = {
    "head": ("llama", {"target_modules": ["v_proj", "lm_head"]}),
    "tied embedding": ("qwen2", {"target_modules": ["embed_tokens"]}),
    "dora": ("llama", {"target_modules": ["q_proj", "down_proj", "embed_tokens"]} | DORA),
    "tokens": ("qwen2", {"trainable_token_indices": [4, 9]}),
    "a parameter": ("llama", {"target_parameters": ["up_proj.weight"]}),
    "all-linear": ("mixtral", {"target_modules": "all-linear"}),
    "down alone": ("qwen3_moe", {"target_parameters": ["experts.down_proj"]}),
    "interleaved experts": ("gpt_oss", EXPERTS),
    "transposed experts": ("llama4_text", EXPERTS),
    "tiled": ("qwen3_5_text", {"target_modules": ["out_proj"]}),
    "tiled dora": ("qwen3_5_text", {"target_modules": ["out_proj"]} | DORA),
}
READING = ("dora", "tokens", "a parameter", "tiled dora")
every_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(name, marks=reads_the_weight if name in READING else on_the_codes)
        for name in CASES
    ],
)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Copies of a float model and of what its file loads as, which have the same values."""

    @cache
    def made(model_type, format):
        torch.manual_seed(0)
        path = tmp_path_factory.mktemp("finetuning") / "model.gguf"
        if model_type in HYBRIDS:
            write_hybrid(path, stock := hybrid_model(model_type))
        else:
            write_model(path, stock := small_model(model_type), format)
        return stock, load_exactly(path)

    return lambda model_type, format="q8_0": copy.deepcopy(made(model_type, format))


def adapt(model, **options):
    """With an adapter that has been trained: the same one at each call."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["k_proj"]} | options)
    model = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in sorted(trained(model).items()):
            noise = 0.05 * torch.randn(parameter.shape, generator=generator)
            parameter.copy_(noise + ("magnitude" in name))
    return model.eval()


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def gradients(model):
    model.train()(IDS, labels=IDS).loss.backward()
    return {name: parameter.grad for name, parameter in trained(model).items()}


def assert_agree(got, expected, bound=1e-4):
    assert relative_error(got, expected) < bound


def assert_same_gradients(model, stock, bound=1e-3):
    got, expected = gradients(model), gradients(stock)
    assert got.keys() == expected.keys()
    for name, gradient in got.items():
        assert_agree(gradient, expected[name], bound)


@every_case
def test_an_adapter_trains_as_on_the_float_model(case, pair):
    model_type, options = CASES[case]
    stock, model = (adapt(each, **options) for each in pair(model_type))
    assert_agree(logits(model), logits(stock))
    model.gradient_checkpointing_enable()
    assert_same_gradients(model, stock)
    with model.eval().disable_adapter():
        assert_agree(logits(model), logits(pair(model_type)[0]))


@every_case
def test_an_adapter_moves_between_the_float_model_and_the_quantized(case, pair, tmp_path):
    model_type, options = CASES[case]
    for source, target in [(0, 1), (1, 0)]:
        tuned, base = adapt(pair(model_type)[source], **options), pair(model_type)[target]
        tuned.save_pretrained(tmp_path / str(source))
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / str(source))
        assert_agree(logits(loaded), logits(tuned))


@pytest.mark.parametrize("case", ["head", "all-linear"])
def test_transformers_loads_and_saves_the_adapter_too(case, pair, tmp_path):
    model_type, options = CASES[case]
    stock, model = pair(model_type)
    (tuned := adapt(stock, **options)).save_pretrained(tmp_path / "first")
    model.load_adapter(str(tmp_path / "first"))
    assert_agree(logits(model), logits(tuned))
    model.save_pretrained(tmp_path / "second")
    again = peft.PeftModel.from_pretrained(pair(model_type)[0], tmp_path / "second")
    assert_agree(logits(again), logits(tuned))


@on_the_codes
@pytest.mark.parametrize("gathered", [0, adapted._GATHERED_ELEMENTS])
@pytest.mark.parametrize("adapters", [1, 2])
def test_no_step_expands_a_stack_of_experts(gathered, adapters, pair, monkeypatch):
    monkeypatch.setattr(adapted, "_GATHERED_ELEMENTS", gathered)
    stock, model = (adapt(each, **EXPERTS) for each in pair("gpt_oss"))
    for each in (stock, model) * (adapters - 1):
        torch.manual_seed(0)
        each.add_adapter("more", replace(each.peft_config["default"], init_lora_weights=False))
        each.base_model.set_adapter(["default", "more"])
    monkeypatch.setattr(tq.QuantTensor, "dequantize", None)
    assert_same_gradients(model, stock)


def merge_reporting(merge):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = merge()
    ours = [str(each.message) for each in caught if "torchqkern" in each.filename]
    return result, ours


@every_case
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_rounds_and_unmerging_is_exact(case, safe_merge, pair):
    model_type, options = CASES[case]
    stock, model = (adapt(each, **options) for each in pair(model_type))
    before, kinds = logits(model), formats(model)
    _, (report,) = merge_reporting(lambda: model.merge_adapter(safe_merge=safe_merge))
    assert 90 <= int(re.match(r"(\d+)% of the update survived", report)[1]) <= 105
    stock.merge_adapter()
    assert_agree(logits(model), logits(stock), 0.03)
    assert formats(model) == kinds
    assert merge_reporting(model.unmerge_adapter)[1] == []
    assert_same(logits(model), before)


@every_case
def test_merging_into_the_dequantized_model_is_exact(case, pair):
    model_type, options = CASES[case]
    stock, model = (adapt(each, **options) for each in pair(model_type))
    names = set(trained(model))
    model.dequantize()
    assert set(trained(model)) == names
    got, expected = (each.merge_and_unload().state_dict() for each in (model, stock))
    torch.testing.assert_close(got, expected)


def test_the_report_is_what_the_weights_show(pair):
    def weights(model):
        model = tq.dequantize_(copy.deepcopy(model))
        return torch.cat([p.detach().flatten() for p in model.parameters()])

    stock, model = pair("mixtral", "q4_0")
    old = weights(model)
    stock, model = (
        adapt(each, target_modules="all-linear", lora_alpha=2) for each in (stock, model)
    )
    merged, (report,) = merge_reporting(model.merge_and_unload)
    routers = {name for name, _ in merged.named_parameters() if name.endswith("mlp.gate.weight")}
    stock = stock.merge_and_unload()
    for each in (stock, merged):
        each.load_state_dict(
            {k: pair("mixtral", "q4_0")[0].state_dict()[k] for k in routers}, False
        )
    asked, made = weights(stock) - old, weights(merged) - old
    kept = asked @ made / (asked @ asked)
    noise = (made - kept * asked).norm() / asked.norm()
    assert kept < 0.98 and noise > 0.5
    assert report.startswith(
        f"{kept:.0%} of the update survived rounding into 14 quantized weights, "
        f"with noise of {noise:.0%} of its size"
    )


@reads_the_weight
@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("case", ["dora", "tokens", "all-linear"])
def test_merging_moves_a_format_with_no_encoder_to_a_finer_one(case, safe_merge, pair, monkeypatch):
    model_type, options = CASES[case]
    stock, model = (adapt(each, **options) for each in pair(model_type, "q4_0"))
    before = logits(model)
    monkeypatch.setitem(FORMATS, "q4_0", replace(FORMATS["q4_0"], encoder=None, kv=False))
    _, (report,) = merge_reporting(lambda: model.merge_adapter(safe_merge=safe_merge))
    assert re.search(r"q4_0 has no encoder, so \d+ of its weights became q8_0", report)
    assert_agree(logits(model), logits(stock.merge_and_unload()), 0.03)
    model.unmerge_adapter()
    assert_same(logits(model), before)


@reads_the_weight
@pytest.mark.parametrize("tuner", ["LoHa", "IA3", "OFT"])
def test_other_tuners_merge(tuner, pair):
    options = {"IA3": {"feedforward_modules": [], "init_ia3_weights": False}}
    config = getattr(peft, f"{tuner}Config")(
        target_modules=["out_proj"], **options.get(tuner, {"init_weights": False})
    )
    model = peft.get_peft_model(pair("qwen3_5_text")[1], config).eval()
    expected = logits(model)
    assert_agree(logits(model.merge_and_unload()), expected, 0.03)


def one_layer(format, config):
    layer = torch.nn.Sequential(torch.nn.Linear(512, 128, bias=False))
    floats = layer[0].weight.detach().clone()
    tq.quantize_(layer, format)
    old = layer[0].weight.dequantize()
    return peft.get_peft_model(layer, config), old, (old - floats).norm()


@pytest.mark.filterwarnings("ignore:.*of the update survived")
@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q4_k", "q6_k", "iq4_nl", "mxfp4", "fp6"])
@pytest.mark.parametrize(("size", "most_noise"), [(0.2, 0.9), (5, 1.15)])
def test_an_update_far_below_a_step_survives_and_a_large_one_is_rounded(format, size, most_noise):
    """Sizes are beside the weight's own error. Rounding to the nearest keeps 3% of a small one."""
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model, old, error = one_layer(format, config)
    layer = model.base_model.model[0]
    layer.scaling["default"] *= size * error / layer.get_delta_weight("default").detach().norm()
    asked, twin = layer.get_delta_weight("default").detach(), copy.deepcopy(model)
    made, again = (each.merge_and_unload()[0].weight.dequantize() - old for each in (model, twin))
    assert 0.85 < (asked * made).sum() / asked.square().sum() < 1.1
    assert (made - asked).norm() < most_noise * error
    assert_same(made, again)


@pytest.mark.filterwarnings("ignore:.*of the update survived")
def test_a_merge_that_scales_rows_adds_no_steps():
    model, old, error = one_layer(
        "q4_0", peft.IA3Config(target_modules=["0"], feedforward_modules=[])
    )
    model.base_model.model[0].ia3_l["default"].data.fill_(1.02)
    assert (model.merge_and_unload()[0].weight.dequantize() - 1.02 * old).norm() < 0.05 * error
