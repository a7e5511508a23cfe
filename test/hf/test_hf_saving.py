"""save_pretrained and from_pretrained for quantized models."""

import copy
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from gguf_files import small_model, write_model
from safetensors.torch import load_file, save_file
from support import assert_near, assert_same
from tiny_models import ARCHITECTURES, contents, formats, logits, tiny_model
from transformers import AutoModel, AutoModelForCausalLM

import torchqkern as tq
from torchqkern.hf import load_gguf, mark_quantized_, optimize_
from torchqkern.nn._convert import hold
from torchqkern.nn._module import frozen

DATA = Path(__file__).parents[1] / "data"


def quantized(architecture="llama", format="q4_0", **options):
    model = tiny_model(architecture, **options)
    tq.quantize_(model, format)
    return model


def load(folder, **options):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model


def assert_reloads(model, folder, **options):
    model.save_pretrained(folder, **options)
    again = load(folder)
    assert formats(again) == formats(model)
    assert len(list(again.parameters())) == len(list(model.parameters()))
    assert_same(logits(again), logits(model))
    return again


@pytest.mark.parametrize(("format", "dtype"), [("q4_k", torch.float32), ("fp6", torch.bfloat16)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_reloading_gives_identical_logits(architecture, format, dtype, tmp_path):
    model = quantized(architecture, format, dtype=dtype)
    again = assert_reloads(model, tmp_path / "first")
    assert list(map(type, again.modules())) == list(map(type, model.modules()))
    assert_reloads(again, tmp_path / "second", max_shard_size="10kB")


def test_a_model_quantized_in_place_saves_over_a_float_one(tmp_path):
    tiny_model("gemma2").save_pretrained(tmp_path, max_shard_size="50kB")
    model = tiny_model()
    tq.quantize_(model, "q8_0")
    assert_reloads(pickle.loads(pickle.dumps(model)), tmp_path)
    assert_reloads(model, tmp_path)


def put_in_by_hand(model):
    attention = model.model.layers[0].self_attn
    attention.q_proj = tq.nn.QuantLinear(tq.quantize(attention.q_proj.weight, "q4_0"))


def put_in_a_new_list(model):
    model.model.layers = torch.nn.ModuleList(model.model.layers)
    model.model.layers[0] = quantized("mixtral").model.layers[0]


def put_in_a_new_head(model):
    model.lm_head = torch.nn.Linear(64, 260, bias=False)
    model.lm_head.weight = frozen(tq.quantize(model.lm_head.weight, "q8_0"))


def quantize_through_another_model(model):
    other = tiny_model("mixtral")
    other.model.layers[1] = model.model.layers[1]
    for layer in other.model.layers:
        tq.quantize_(layer, "q4_0")


def quantize_in_a_server(model):
    gc.freeze()
    try:
        tq.quantize_(model.model.layers[0], "q4_0")
    finally:
        gc.unfreeze()


PARTS = {
    "a layer in a new list": put_in_a_new_list,
    "the weight of a new head": put_in_a_new_head,
    "a shared layer": quantize_through_another_model,
    "a layer that the collector does not list": quantize_in_a_server,
    "the body": lambda model: tq.quantize_(model.model, "q4_0"),
    "a layer": lambda model: tq.quantize_(model.model.layers[1].mlp, "q4_0"),
    "the head": lambda model: tq.quantize_(model.lm_head, "q4_0"),
    "a wrapper": lambda model: tq.quantize_(torch.nn.ModuleDict({"lm": model}), "q4_0"),
    "a layer by hand": put_in_by_hand,
    "an embedding by hand": lambda model: model.set_input_embeddings(
        tq.nn.QuantEmbedding.from_embedding(model.get_input_embeddings(), "q8_0")
    ),
    "a state dict": lambda model: model.load_state_dict(
        quantized("mixtral").state_dict(), strict=False, assign=True
    ),
}


@pytest.mark.parametrize("part", PARTS)
def test_a_model_that_is_quantized_in_part_or_from_outside_is_saved(part, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    PARTS[part](model)
    assert any(formats(assert_reloads(model, tmp_path)).values())


def test_a_copy_that_is_quantized_in_part_is_saved(tmp_path):
    model = copy.deepcopy(tiny_model())
    tq.quantize_(model.model.layers[0].mlp, "q8_0")
    assert_reloads(model, tmp_path)


def test_a_forward_does_not_look_for_models_to_make_saveable(monkeypatch):
    model, searches = quantized(), []
    monkeypatch.setattr(
        "torchqkern.nn._hf_saving.models_around", lambda m: searches.append(m) or []
    )
    logits(model)
    assert not searches
    model.model.layers.append(model.model.layers[0])
    assert searches == [model.model.layers]


def test_the_body_of_a_quantized_model_is_saved(tmp_path):
    body, ids = quantized(tie_word_embeddings=True).model, torch.arange(5)[None]
    body.save_pretrained(tmp_path)
    assert_same(AutoModel.from_pretrained(tmp_path)(ids)[0], body(ids)[0])


@pytest.mark.parametrize("architecture", ["gemma2", "granitemoe"])
def test_the_settings_of_layers_are_kept(architecture, tmp_path):
    model = quantized(architecture)
    mlp = list(model.model.layers[1].modules())
    experts = [module for module in mlp if isinstance(module, tq.nn.QuantExperts)]
    for layer in [model.lm_head, model.model.layers[0].self_attn.q_proj, *experts]:
        layer.activations = "float"
    for layer in experts:
        layer.keep_on_cpu, layer.activation = True, "relu"
    again = assert_reloads(assert_reloads(model, tmp_path), tmp_path)
    assert not any("lm_head" in key for key in load_file(tmp_path / "model.safetensors"))
    for name in ("activations", "keep_on_cpu", "activation"):
        found, expected = ([getattr(m, name, 0) for m in one.modules()] for one in (again, model))
        assert found == expected


def test_reloading_follows_the_file(tmp_path):
    model = tiny_model("mixtral")
    tq.quantize_(model, "fp5", filter=lambda module, name: "q_proj" in name)
    tq.quantize_(model, "q8_0", filter=lambda module, name: "layers.0" in name)
    embedding, experts = model.model.embed_tokens, model.model.layers[0].mlp.experts
    hold(embedding, frozen(tq.quantize(embedding.weight, "q5_1")))
    gate, up = experts.gate_up.dequantize().chunk(2, 1)
    pair = tq.quantize(gate, "q4_0"), tq.quantize(up, "q5_0")
    model.model.layers[0].mlp.experts = type(experts)(pair, experts.down)
    assert len(set(formats(assert_reloads(model, tmp_path)).values())) == 6


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "granitemoe"])
def test_a_model_from_a_gguf_file_reloads(architecture, tmp_path):
    def format(name):
        return "q5_0" if "gate" in name else "q8_0"

    model = load_gguf(write_model(tmp_path / "model.gguf", small_model(architecture), format))
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved", attn_implementation=model.config._attn_implementation)
    optimize_(again)  # as load_gguf does
    assert formats(again) == formats(model)
    assert_same(logits(again), logits(model))


def test_a_tied_weight_is_stored_once_and_a_broken_tie_twice(tmp_path):
    model = quantized(tie_word_embeddings=True)
    assert_reloads(model, tmp_path)
    assert not any("lm_head" in key for key in load_file(tmp_path / "model.safetensors"))
    model.model.embed_tokens = torch.nn.Embedding(260, 64)
    assert_reloads(model, tmp_path)


def test_another_dtype_or_class_may_load_it(tmp_path):
    model = quantized("gpt_oss", "fp6")
    model.save_pretrained(tmp_path)
    half = load(tmp_path, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in half.parameters()} == {torch.bfloat16}
    assert_same(half.lm_head.weight.dequantize(torch.float32), model.lm_head.weight.dequantize())
    ids = torch.arange(5)[None]
    assert_same(AutoModel.from_pretrained(tmp_path)(ids)[0], model.model(ids)[0])


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_saved_in_each_version_loads(version):
    model = load(DATA / f"pretrained_v{version}")
    assert set(formats(model).values()) == {None, "fp6_e3m2", "q4_0", "q5_0", "q8_0"}
    expected = load_file(DATA / "pretrained_v1_logits.safetensors")["logits"]
    assert_near(logits(model), expected, "int8")
    assert model.lm_head.activations == {1: None, 2: "int8"}[version]


def test_experts_pickled_in_version_1_with_their_models_config_run():
    experts, inputs, expected = torch.load(DATA / "experts_v1.pt", weights_only=False)
    assert_near(experts(*inputs), expected)
    assert experts.config.quantization_config.head is None


def test_a_later_version_is_refused(tmp_path):
    quantized().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["version"] == 2
    config["quantization_config"] |= {"version": 3, "a_new_option": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"version 3 .* upgrade torchqkern"):
        load(tmp_path)


def test_without_the_import_a_model_saves_and_loading_says_what_to_import(tmp_path):
    code = """if True:
        import sys, torchqkern, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        torchqkern.quantize_(model.model.layers, "q8_0")
        model.save_pretrained(sys.argv[1])
        transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    """
    tiny_model().save_pretrained(tmp_path)
    command = [sys.executable, "-c", code, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "q8_0" in formats(load(tmp_path)).values()
    assert done.returncode == 1
    assert done.stderr.strip().endswith("import torchqkern.hf before loading this model")


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("lm_head.weight.quant_data", lambda t: t + 1, "lm_head.weight: .*its checksum"),
        ("lm_head.weight.quant_header", lambda t: t[:-3], "lm_head.weight: .*damaged"),
        ("lm_head.weight.quant_scales", None, "lm_head.weight: .*lacks 'weight.quant_scales'"),
        ("model.layers.1.mlp.experts.down.", None, "layers.1.mlp.experts: .*asks for .*'down'"),
    ],
)
def test_damage_names_the_weight(key, damage, message, tmp_path):
    quantized("mixtral").save_pretrained(tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if name.startswith(key)]:
        value = tensors.pop(name)
        if damage:
            tensors[name] = damage(value)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_config_that_does_not_match_is_an_error(tmp_path):
    quantized().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"asks for .*\(64, 32\).* has .*\(64, 96\)"):
        load(tmp_path, intermediate_size=32)


def failing(function, call, error):
    """`function`, but for raising `error` just after it has run for the `call`th time."""
    calls = []

    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            raise error

    return wrapper


@pytest.mark.parametrize(
    ("module", "name", "call", "error"),
    [
        (transformers.modeling_utils, "safe_save_file", 2, OSError),
        *((os, "replace", call, KeyboardInterrupt) for call in (1, 3, 4, 6)),
    ],
)
def test_a_failed_write_leaves_the_folder_as_it_was(
    module, name, call, error, tmp_path, monkeypatch
):
    quantized().save_pretrained(tmp_path)
    before, model = contents(tmp_path), quantized(format="fp6")
    monkeypatch.setattr(module, name, failing(getattr(module, name), call, error))
    with pytest.raises(error):
        model.save_pretrained(tmp_path, max_shard_size="50kB")
    assert contents(tmp_path) == before
    assert_reloads(model, tmp_path)


def test_what_sigkill_leaves_at_any_rename_is_one_model_again(tmp_path, monkeypatch):
    folder, replace, remains = tmp_path / "model", os.replace, []
    quantized().save_pretrained(folder)
    before = contents(folder)

    def copying(*paths):
        replace(*paths)
        remains.append(shutil.copytree(folder, tmp_path / str(len(remains))))

    monkeypatch.setattr(os, "replace", copying)
    quantized(format="fp6").save_pretrained(folder, max_shard_size="50kB")
    assert [(left / "config.json").exists() for left in remains].index(True) == len(remains) - 1
    for left in remains:
        (hidden,) = left.glob(".saving-*")
        is_new = (hidden / "arriving").exists()
        for path in list((hidden / ("arriving" if is_new else "old")).iterdir()):
            path.rename(left / path.name)
        shutil.rmtree(hidden)
        assert contents(left) == (contents(folder) if is_new else before)


def test_a_kill_waits_until_the_files_are_in_place(tmp_path, monkeypatch):
    quantized().save_pretrained(tmp_path)
    model, replace, seen = quantized(format="fp6"), os.replace, []
    monkeypatch.setattr(
        os, "replace", lambda *paths: [replace(*paths), signal.raise_signal(signal.SIGTERM)]
    )
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(sorted(os.listdir(tmp_path))))
    try:
        model.save_pretrained(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen[0] == ["config.json", "generation_config.json", "model.safetensors"]
    assert_same(logits(load(tmp_path)), logits(model))


def test_saving_replaces_the_previous_checkpoint_and_nothing_else(tmp_path):
    quantized().save_pretrained(tmp_path, variant="other")
    (tmp_path / "notes.txt").write_text("mine")
    model = assert_reloads(quantized(), tmp_path)
    assert_reloads(quantized(), tmp_path, max_shard_size="50kB")
    assert_reloads(model, tmp_path)
    assert sorted(contents(tmp_path)) == [
        "config.json",
        "generation_config.json",
        "model.other.safetensors",
        "model.safetensors",
        "notes.txt",
    ]


def test_a_rank_that_writes_nothing_leaves_the_folder_for_the_one_that_does(tmp_path):
    quantized().save_pretrained(tmp_path / "new", is_main_process=False)
    assert contents(tmp_path / "new") == {}


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model, other = quantized(), quantized()
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same(logits(load(tmp_path)), logits(other))


def test_bad_arguments_are_errors(tmp_path):
    model = quantized()
    for option in ("push_to_hub", "save_original_format"):
        with pytest.raises(ValueError, match=f"{option} must be False"):
            model.save_pretrained(tmp_path, **{option: True})
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="is a file"):
        model.save_pretrained(tmp_path / "file")
    with pytest.raises(ValueError, match="no quantized weight"):
        mark_quantized_(tiny_model())
    with pytest.raises(TypeError, match="must be a transformers model, got QuantLinear"):
        mark_quantized_(model.lm_head)
