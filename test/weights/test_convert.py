"""quantize_ on whole models."""

import copy

import pytest
import torch
from support import assert_near, assert_same, both_kinds
from tiny_models import tiny_model
from torch import nn

import torchqkern as tq
from torchqkern.cli._check import relative_error


def outcomes(report):
    return {layer.name: (layer.format, layer.note) for layer in report.layers}


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


@both_kinds
def test_layers_are_quantized_in_place(format, device):
    model = mlp(64, 32, 8).to(device)
    first, calls = model[0], []
    first.register_forward_hook(lambda *_: calls.append(1))
    expected = nn.Sequential(*(tq.nn.QuantLinear.from_linear(layer, format) for layer in model))
    report = tq.quantize_(model, format)
    assert model[0] is first and type(first) is tq.nn.QuantLinear
    x = torch.randn(3, 64, device=device)
    assert_same(model(x), expected(x))
    assert calls == [1]
    assert outcomes(report) == {"0": (format, ""), "1": (format, "")}
    assert report.bytes_before == 4 * (65 * 32 + 33 * 8)
    assert report.bytes_after == sum(layer.weight.nbytes for layer in model) + 4 * 40


def test_the_model_may_itself_be_a_linear():
    layer = nn.Linear(32, 4)
    tq.quantize_(layer, "Q8_0")
    assert layer.weight.format == "q8_0"


@pytest.mark.parametrize(
    ("format", "fallback"),
    [
        ("q2_k", "iq4_nl"),
        ("q3_k", "iq4_nl"),
        ("iq4_xs", "iq4_nl"),
        ("q4_k", "q5_0"),
        ("q5_k", "q5_1"),
        ("q6_k", "q8_0"),
    ],
)
def test_a_width_that_does_not_fit_falls_back_as_in_llama_cpp(format, fallback):
    model = mlp(256, 576, 100, 4)
    report = tq.quantize_(model, format)
    assert [layer.format for layer in report.layers] == [format, fallback, None]
    assert [getattr(layer.weight, "format", None) for layer in model] == [format, fallback, None]
    assert "multiple of 256, got 576" in report.layers[1].note


def test_a_filter_and_a_second_call_mix_formats():
    model = mlp(32, 32, 32)
    report = tq.quantize_(model, "q8_0", filter=lambda module, name: name == "1")
    assert outcomes(report) == {"0": (None, "left out by the filter"), "1": ("q8_0", "")}
    report = tq.quantize_(model, "q4_0")
    assert outcomes(report) == {"0": ("q4_0", ""), "1": ("q8_0", "already quantized")}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e9])
def test_a_failure_leaves_the_model_unchanged(bad):
    model = mlp(32, 32, 32)
    model[1].weight.data[3, 4] = bad
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="cannot quantize 1, so the model is unchanged"):
        tq.quantize_(model, "q4_0")
    assert [type(layer) for layer in model] == [nn.Linear] * 2
    assert_same(model.state_dict(), before)


def tied():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50, bias=False))
    model[1].weight = model[0].weight
    return model


@both_kinds
def test_tied_weights_stay_one_copy(format, device):
    model = tied()
    report = tq.quantize_(model, format)
    assert report.bytes_after == model[1].weight.nbytes
    other = copy.deepcopy(model.to(device).half().float())
    other.load_state_dict(model.state_dict())
    for one in (model, other):
        assert one[0].weight is one[1].weight
        values = one[0].weight.dequantize().double()
        assert_near(one(torch.arange(50, device=device)), values @ values.T, "int8")


def test_a_tie_is_never_broken():
    model = mlp(32, 32, 32)
    model[1].weight = model[0].weight
    report = tq.quantize_(model, "q4_0", filter=lambda module, name: name == "0")
    assert outcomes(report)["0"] == (None, "tied to 1: left out by the filter")
    model = tied()
    model[0].max_norm = 1.0
    assert outcomes(tq.quantize_(model, "q4_0"))["1"][0] is None
    model = nn.ModuleDict({"linear": nn.Linear(32, 32)})
    model.table = model.linear.weight
    assert outcomes(tq.quantize_(model, "q4_0"))["linear"][0] is None


def test_layers_that_use_their_weight_directly_stay_float():
    model = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval()
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        expected = model(x)
        report = tq.quantize_(model, "q8_0")
        assert 0 < relative_error(model(x), expected) < 0.01
    formats = {layer.name: layer.format for layer in report.layers}
    assert formats == {"self_attn.out_proj": None, "linear1": "q8_0", "linear2": "q8_0"}


def test_a_transformers_model_generates_and_stays_tied(device):
    model = tiny_model(tie_word_embeddings=True)
    twin = copy.deepcopy(model).to(device)
    tq.quantize_(model, "fp6", head="fp6")
    model.to(device).tie_weights()
    assert isinstance(model.lm_head.weight, tq.QuantTensor)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    twin.load_state_dict(model.state_dict())  # dequantizes into the float model
    ids = torch.randint(99, (2, 6), device=device)
    assert_near(model(ids).logits, twin(ids).logits, slack=5)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert_same(model.generate(ids, **options), twin.generate(ids, **options))
