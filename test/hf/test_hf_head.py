"""The output head has a format of its own."""

import peft
import pytest
import torch
from tiny_models import formats, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import torchqkern as tq
from torchqkern._formats import Format
from torchqkern.hf import TorchqkernConfig


@pytest.mark.parametrize(
    ("format", "width", "head", "expected"),
    [
        ("q2_k", 256, None, "q6_k"),
        ("fp6", 256, None, "q6_k"),
        ("fp7_e3m3", 256, None, "q6_k"),
        ("q8_0", 256, None, "q8_0"),
        ("q5_k", 64, None, "q8_0"),
        ("fp7_e2m4", 64, None, "q8_0"),
        ("fp6", 48, None, None),
        ("q8_0", 64, "FP4", "fp4_e2m1"),
        ("fp6", 64, "q4_k", "q5_0"),
    ],
)
def test_the_head_and_a_tied_embedding(format, width, head, expected, tmp_path):
    model = tiny_model(hidden_size=width, num_hidden_layers=1, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    body = tq.quantize_(torch.nn.Linear(width, 4), format).layers[0].format
    assert tq.quantize_(model, format, head=head).layers[-1].format == expected
    found = formats(model)
    assert found["lm_head.weight"] == found["model.embed_tokens.weight"] == expected
    assert found["model.layers.0.mlp.up_proj.weight"] == body
    config = TorchqkernConfig(format, head=head)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert formats(loaded) == found


@pytest.mark.parametrize(
    "whole",
    [
        torch.nn.Sequential,
        lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"])),
    ],
)
def test_the_head_is_found_in_a_wrapper(whole):
    model = tiny_model()
    head = model.lm_head
    tq.quantize_(whole(model), "q4_0")
    assert head.weight.format == "q8_0"


def test_the_head_is_found_in_a_part_and_takes_the_format_that_is_chosen_for_it_alone():
    model = tiny_model("bert", hidden_size=32, tie_word_embeddings=False, is_decoder=True)
    report = tq.quantize_(model.cls, "q4_0")
    assert [layer.format for layer in report.layers] == ["q4_0", "q8_0"]
    assert tq.quantize_(tiny_model().lm_head, "q4_0").layers[0].format == "q4_0"


def test_a_classifiers_last_layer_is_its_head():
    model = AutoModelForSequenceClassification.from_config(tiny_model().config)
    tq.quantize_(model, "q4_0")
    assert model.score.weight.format == "q8_0"


def test_a_format_with_no_encoder_loads_and_is_refused_for_floats(tmp_path, monkeypatch):
    def refuse(format):
        if format.name == "q4_0":
            raise ValueError("q4_0 has no encoder")

    model = tiny_model()
    model.save_pretrained(tmp_path / "float")
    tq.quantize_(model, "q4_0")
    model.save_pretrained(tmp_path / "saved")
    monkeypatch.setattr(Format, "check_encoder", refuse)
    assert formats(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")) == formats(model)
    config = TorchqkernConfig("q8_0", head="q4_0")
    for call in (
        lambda: tq.quantize(torch.ones(1, 32), "q4_0"),
        lambda: tq.quantize_(tiny_model(), "q8_0", head="q4_0"),
        lambda: AutoModelForCausalLM.from_pretrained(
            tmp_path / "float", quantization_config=config
        ),
    ):
        with pytest.raises(ValueError, match=r"^q4_0 has no encoder"):
            call()


def test_bad_heads_are_errors():
    model = tiny_model()
    with pytest.raises(ValueError, match=r"output head, and this LlamaModel has none"):
        tq.quantize_(model.model, "q4_0", head="q8_0")
    with pytest.raises(ValueError, match="format must be one of"):
        tq.quantize_(model, "q4_0", head="q9")
    assert not any(formats(model).values())
