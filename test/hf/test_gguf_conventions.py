"""What load_gguf takes as llama.cpp does: sampler settings and early layouts. Its progress bar."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import metadata_of, small_model, tensors_of, write, write_model
from transformers import GenerationConfig, logging

from torchqkern.hf import load_gguf
from torchqkern.hf.gguf import progress

IDS = torch.tensor([[5, 9, 77, 3]])


@torch.no_grad()
def logits(path):
    return load_gguf(path)(IDS).logits


def recommending(tmp_path, **keys):
    model, keys = small_model(), {f"general.sampling.{key}": x for key, x in keys.items()}
    return load_gguf(write_model(tmp_path / "m.gguf", model, metadata=metadata_of(model) | keys))


def answer(model, **options):
    torch.manual_seed(0)
    return model.generate(IDS, max_new_tokens=6, min_new_tokens=6, **options).tolist()


def test_generate_samples_as_the_file_says_unless_told_otherwise(tmp_path):
    keys = {"temp": 5.1, "top_k": -1, "top_p": 0.9, "min_p": 0.01, "penalty_repeat": 1.1}
    model = recommending(tmp_path, **keys, penalty_last_n=8, mirostat=0, mirostat_tau=5.0)
    options = {"do_sample": True, "temperature": 5.1, "top_k": 0, "top_p": 0.9, "min_p": 0.01}
    options["repetition_penalty"] = 1.1
    model.save_pretrained(tmp_path / "saved")
    assert options.items() <= GenerationConfig.from_pretrained(tmp_path / "saved").to_dict().items()
    own, greedy = answer(model), answer(model, do_sample=False, repetition_penalty=1.0)
    model.generation_config = GenerationConfig(eos_token_id=1)
    assert answer(model, **options) == own != greedy == answer(model)


def test_a_temperature_of_0_is_greedy(tmp_path):
    model = recommending(tmp_path, temp=0.0, top_k=5)
    model.generation_config.validate(strict=True)
    assert answer(model) == answer(model, do_sample=False)


@pytest.mark.parametrize(("key", "value"), [("mirostat", 2), ("top_p", 7.0), ("top_k", "many")])
def test_a_sampler_setting_that_is_not_followed_is_named(key, value, tmp_path):
    with pytest.warns(UserWarning, match=f"not followed here: 'general.sampling.{key}'"):
        assert not recommending(tmp_path, **{key: value}).generation_config.do_sample


@pytest.mark.parametrize("width", [None, 0])
def test_qwen3_moe_needs_no_dense_width(width, tmp_path):
    model = small_model("qwen3_moe")
    metadata, tensors = metadata_of(model), tensors_of(model)
    without = write(tmp_path / "a", metadata | {"qwen3moe.feed_forward_length": width}, tensors)
    assert torch.equal(logits(without), logits(write(tmp_path / "b", metadata, tensors)))


def unstacked(tensors):
    apart = {name: tensor for name, tensor in tensors.items() if "_exps" not in name}
    for name in sorted(tensors.keys() - apart.keys()):
        data, kind = tensors[name]
        apart |= {name.replace("_exps", f".{n}"): (data[n], kind) for n in (2, 0, 3, 1)}
    return apart


@pytest.mark.parametrize("format", ["q8_0", "f16"])
def test_mixtral_with_a_tensor_for_each_expert(format, tmp_path):
    model = small_model("mixtral")
    metadata, tensors = metadata_of(model), tensors_of(model, format)
    apart = write(tmp_path / "a", metadata, unstacked(tensors))
    assert torch.equal(logits(apart), logits(write(tmp_path / "b", metadata, tensors)))


def test_experts_that_make_no_stack(tmp_path):
    model = small_model("mixtral")
    stacks, name = tensors_of(model), "blk.1.ffn_up.2.weight"
    apart = unstacked(stacks)
    for cause, tensors in {
        f"lacks the tensor {name}": {key: x for key, x in apart.items() if key != name},
        "differ in format or shape": apart | {name: (torch.zeros(2, 32), Type.F32)},
        "it has both": apart | stacks,
    }.items():
        with pytest.raises(ValueError, match=cause):
            load_gguf(write(tmp_path / "m.gguf", metadata_of(model), tensors))


def test_a_bar_shows_for_a_large_file_unless_bars_are_off(tmp_path, monkeypatch, capsys):
    def shown(is_on):
        monkeypatch.setattr(logging, "_tqdm_active", is_on)
        load_gguf(path)
        return capsys.readouterr().err

    path = write_model(tmp_path / "m.gguf", small_model())
    assert shown(True) == ""
    monkeypatch.setattr(progress, "_LEAST_BYTES", 1000)
    assert "Loading weights: 100%" in shown(True).split("\r")[-1]
    assert shown(False) == ""
