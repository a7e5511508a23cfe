"""peft's adapters on quantized models."""

import copy

import peft
import pytest
import torch
from support import assert_same, relative_error
from tiny_models import formats, logits, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import torchqkern as tq
from torchqkern.hf import mark_quantized_

IDS = torch.arange(8)[None]


def floating(architecture="llama", **options):
    """The same model at each call."""
    torch.manual_seed(0)
    return tiny_model(architecture, **options)


def quantized(architecture="llama", format="q4_0"):
    model = floating(architecture, tie_word_embeddings=True)
    tq.quantize_(model, format)
    mark_quantized_(model)
    return model


def lora(**options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **options)


def test_lora_trains_and_its_adapter_reloads(tmp_path):
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(quantized()), lora())
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    ids, losses = torch.randint(256, (2, 12)), []
    for _ in range(8):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(quantized(), tmp_path / "adapter")
    assert_same(logits(again), logits(model.eval()))


def test_an_adapter_added_by_transformers_is_saved_alone(tmp_path):
    quantized().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.add_adapter(lora(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))


def all_linear():
    return peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)


LOADERS = {
    "peft": peft.PeftModel.from_pretrained,
    "transformers": lambda model, folder: model.load_adapter(str(folder)) and model,
}


def test_an_adapter_on_the_biases_of_quantized_experts_is_refused():
    model = quantized("gpt_oss")
    before = formats(model)
    with pytest.raises(NotImplementedError, match=r"down_proj_bias.*take no adapter on a bias"):
        peft.get_peft_model(model, lora(target_parameters=["experts.down_proj_bias"]))
    assert formats(model) == before


def test_an_adapter_may_target_the_experts_that_stay_in_floating_point():
    model = floating("mixtral")
    tq.quantize_(model, "q8_0", filter=lambda module, name: name != "model.layers.1.mlp.experts")
    config = lora(target_parameters=["layers.1.mlp.experts.gate_up_proj"])
    config.target_modules = {"q_proj"}
    assert any("experts.lora_A" in key for key in formats(peft.get_peft_model(model, config)))


def test_quantizing_after_peft_keeps_the_adapter_whole():
    config = all_linear()
    config.r, config.modules_to_save = 32, ["lm_head"]
    model = peft.get_peft_model(floating("mixtral"), config)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    expected = logits(model)
    tq.quantize_(model, "q8_0")
    assert model.base_model.model.model.layers[0].mlp.experts.get_base_layer().down.format == "q8_0"
    assert all(model.get_parameter(name) is p for name, p in trained.items())
    assert 0 < relative_error(logits(model), expected) < 0.05


@pytest.mark.parametrize(
    ("tuner", "options"),
    [
        ("Lora", {"use_dora": True}),
        ("Lora", {"use_dora": True, "target_modules": ["embed_tokens"]}),
        ("Lora", {"trainable_token_indices": [1, 2]}),
        *((tuner, {}) for tuner in ("Glora", "Hira", "Paca", "Peanut", "Shira", "Supertuning")),
    ],
)
def test_quantizing_leaves_the_weights_that_an_adapter_computes_with(tuner, options):
    config = getattr(peft, f"{tuner}Config")(**{"target_modules": ["q_proj"]} | options)
    model = peft.get_peft_model(floating(tie_word_embeddings=True), config).eval()
    expected = logits(model)
    assert "its adapter computes with its weight" in str(tq.quantize_(model, "q8_0"))
    assert 0 < relative_error(logits(model), expected) < 0.05


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("architecture", "saved"), [("llama", "lm_head"), ("gemma2", "embed_tokens")]
)
def test_modules_to_save_train_as_float_copies(architecture, saved, loader, tmp_path):
    model = peft.get_peft_model(quantized(architecture), lora(modules_to_save=[saved]))
    assert relative_error(logits(model), logits(quantized(architecture))) < 0.02
    (weight,) = (p for name, p in model.named_parameters() if "modules_to_save" in name)
    model(IDS, labels=IDS).loss.backward()
    assert type(weight) is torch.nn.Parameter and weight.grad.any()
    torch.optim.SGD([weight], 0.1).step()
    model.save_pretrained(tmp_path)
    assert_same(logits(LOADERS[loader](quantized(architecture), tmp_path)), logits(model))
    assert formats(copy.deepcopy(model)) == formats(model)


def test_a_classifiers_head_trains():
    model = AutoModelForSequenceClassification.from_config(floating().config)
    tq.quantize_(model, "q4_0")
    model = peft.get_peft_model(model, lora(task_type="SEQ_CLS"))
    model(IDS, labels=torch.tensor([1])).loss.backward()
    assert model.score.modules_to_save["default"].weight.grad.any()


def test_a_tuner_that_trains_whole_layers_gets_float_copies():
    model = peft.get_peft_model(quantized(), peft.LNTuningConfig(target_modules=["o_proj"]))
    model(IDS, labels=IDS).loss.backward()
    trained = [p for name, p in model.named_parameters() if "ln_tuning" in name]
    assert len(trained) == 2 and all(p.grad.any() for p in trained)


def test_experts_in_modules_to_save_train_as_float_copies():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"])
    model = peft.get_peft_model(quantized("gpt_oss", "fp6"), config)
    assert relative_error(logits(model), logits(quantized("gpt_oss", "fp6"))) < 1e-4
    model(IDS, labels=IDS).loss.backward()
    trained = [p for name, p in model.named_parameters() if name.endswith("experts.down_proj")]
    assert len(trained) == 2 and all(p.grad.any() for p in trained)
