"""What TRL, accelerate and transformers itself do with a quantized model."""

import copy

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl
from gguf_files import load_exactly, small_model, write_model
from support import assert_same, relative_error
from tiny_models import formats, logits, tiny_model
from transformers import AutoModelForCausalLM

import torchqkern as tq
from torchqkern.hf import TorchqkernConfig, load_gguf_tokenizer

on_the_codes = pytest.mark.filterwarnings("error:.*no quantized kernel")
reads_the_weight = pytest.mark.filterwarnings("ignore:.*no quantized kernel")

ADAPTERS = {
    "lora": ("qwen2", {"target_modules": "all-linear"}),
    "dora": ("llama", {"target_modules": ["v_proj"], "use_dora": True}),
    "experts": ("mixtral", {"target_modules": "all-linear"}),
    "head": ("llama", {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}),
}


def sft_losses(model, tokenizer, folder, bf16, **adapter):
    options = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 3}
    arguments = trl.SFTConfig(folder, use_cpu=True, bf16=bf16, report_to="none", **options)
    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_dict({"text": ["hello there", "12 hells"]}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, **adapter),
    )
    assert arguments.gradient_checkpointing
    trainer.train()
    assert (folder / "checkpoint-3" / "adapter_model.safetensors").exists()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(
    ("case", "bf16"),
    [
        *(
            pytest.param(case, case == "lora", marks=on_the_codes)
            for case in ("lora", "experts", "head")
        ),
        pytest.param("dora", False, marks=reads_the_weight),
    ],
)
def test_sft_trainer_learns_as_on_the_float_model(case, bf16, tmp_path):
    model_type, adapter = ADAPTERS[case]
    path = write_model(tmp_path / "model.gguf", stock := small_model(model_type), "q8_0")
    got, expected = (
        sft_losses(model, load_gguf_tokenizer(path), tmp_path / name, bf16, **adapter)
        for name, model in {"quantized": load_exactly(path), "float": stock}.items()
    )
    assert got[-1] < got[0] - 0.2
    assert got == pytest.approx(expected, rel=0.03 if bf16 else 0.005)


def quantized(architecture="llama", format="fp6", **options):
    model = tiny_model(architecture, **options)
    tq.quantize_(model, format, head=format)
    return model


def from_gguf(folder, architecture):
    return load_exactly(write_model(folder / "model.gguf", small_model(architecture), "q8_0"))


def from_a_folder(folder, architecture):
    tiny_model(architecture).save_pretrained(folder / "float")
    config = TorchqkernConfig("fp6", head="fp6")
    return AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=config)


every_origin = pytest.mark.parametrize(
    "load", [lambda _, architecture: quantized(architecture), from_gguf, from_a_folder]
)


@every_origin
@pytest.mark.parametrize("architecture", ["granitemoe", "gpt_oss"])
def test_dequantize_gives_a_float_model_that_trains_and_saves(load, architecture, tmp_path):
    model = load(tmp_path, architecture)
    expected = logits(model)
    assert model.dequantize() is model and not any(formats(model).values())
    assert not any(type(m).__module__.startswith("torchqkern") for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == model.config.tie_word_embeddings
    assert relative_error(logits(model), expected) < 1e-4
    model.float().save_pretrained(tmp_path / "saved")
    assert "torchqkern" not in (tmp_path / "saved" / "config.json").read_text()
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert relative_error(logits(again), expected) < 1e-4


def test_dequantize_takes_a_dtype_and_refuses_what_has_no_float_form():
    model = quantized()
    assert {p.dtype for p in model.dequantize(torch.bfloat16).parameters()} == {torch.bfloat16}
    stacks = (tq.quantize(torch.randn(2, rows, 32), "q8_0") for rows in (64, 32))
    model = torch.nn.Sequential(quantized(), tq.nn.QuantExperts(*stacks))
    before = formats(model)
    with pytest.raises(TypeError, match="1 is a QuantExperts that stands for no one float layer"):
        tq.dequantize_(model)
    assert formats(model) == before


@every_origin
def test_the_memory_footprint_is_the_bytes_held(load, tmp_path):
    model = load(tmp_path, "llama")
    held = sum(p.nbytes for p in model.parameters())
    assert model.get_memory_footprint(return_buffers=False) == held < model.get_memory_footprint()
    assert held < 0.5 * model.dequantize().get_memory_footprint()


@reads_the_weight
@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
@pytest.mark.parametrize("tokens", [100, 300])
def test_resizing_the_vocabulary_keeps_the_old_tokens(architecture, tokens, tmp_path):
    model = from_gguf(tmp_path, architecture)
    before = logits(model)[..., :tokens]
    assert model.resize_token_embeddings(tokens).weight.format == "q8_0"
    after = logits(model)
    assert after.shape[-1] == model.lm_head.out_features == tokens
    assert relative_error(after[..., : before.shape[-1]], before) < 1e-5
    assert model.generate(torch.tensor([[tokens - 1]]), max_new_tokens=1).shape == (1, 2)
    model.save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert relative_error(logits(again), after) < 1e-4


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
def test_accelerate_offloads_the_weights(architecture):
    model = quantized(architecture)
    expected = logits(model)
    accelerate.cpu_offload(model, torch.device("cpu"))
    for _ in range(2):
        with torch.no_grad():
            assert_same(model(torch.arange(14).view(2, 7)).logits, expected)
        assert all(p.is_meta for p in model.parameters())


def gpt2():
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=64, n_positions=16)
    return AutoModelForCausalLM.from_config(config).eval()


def test_gpt2s_transposed_layers_are_quantized_saved_and_loaded(tmp_path):
    (stock := gpt2()).save_pretrained(tmp_path / "float")
    report = tq.quantize_(model := copy.deepcopy(stock), "q8_0")
    assert [layer.format for layer in report.layers] == ["q8_0"] * 9
    assert report.layers[0].shape == (192, 64) and report.bytes_after < 0.3 * report.bytes_before
    assert 0 < relative_error(logits(model), logits(stock)) < 0.02
    model.save_pretrained(tmp_path / "saved")
    load, config = AutoModelForCausalLM.from_pretrained, TorchqkernConfig("q8_0")
    assert_same(logits(load(tmp_path / "saved")), logits(model))
    assert_same(logits(load(tmp_path / "float", quantization_config=config)), logits(model))
    tq.quantize_(rounded := gpt2(), "q8_0")
    rounded.load_state_dict(stock.state_dict())
    assert_same(logits(rounded), logits(model))
    stock.load_state_dict(model.dequantize().state_dict())
    assert 0 < relative_error(logits(stock), logits(rounded)) < 0.02


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*of the update survived")
@pytest.mark.parametrize("dequantize", [False, True])
def test_an_adapter_of_float_gpt2_loads_and_merges(dequantize, tmp_path):
    stock = gpt2()
    tq.quantize_(model := copy.deepcopy(stock), "q8_0")
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], init_lora_weights=False)
    (tuned := peft.get_peft_model(stock, config)).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(model, tmp_path)
    assert relative_error(logits(loaded), logits(tuned)) < 0.03
    if dequantize:
        loaded.dequantize()
    assert relative_error(logits(loaded.merge_and_unload()), logits(tuned)) < 0.03
    tq.quantize_(tuned, "q8_0")
    assert relative_error(logits(tuned.merge_and_unload()), logits(loaded)) < 0.03
