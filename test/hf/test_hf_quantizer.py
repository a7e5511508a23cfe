"""from_pretrained with a TorchqkernConfig."""

import copy
import pickle
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import assert_same, needs_cuda
from tiny_models import ARCHITECTURES, formats, logits, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import torchqkern as tq
from torchqkern.hf import TorchqkernConfig
from torchqkern.hf.quantizer import loading


def load(folder, format="q4_0", left_out=None, auto=AutoModelForCausalLM, **options):
    config = TorchqkernConfig(format, modules_to_not_convert=left_out)
    return auto.from_pretrained(folder, quantization_config=config, **options)


@pytest.fixture
def llama(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def edit(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(("format", "dtype"), [("q4_k", torch.float32), ("fp6", torch.bfloat16)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loading_gives_what_quantize_gives(architecture, format, dtype, tmp_path):
    tiny_model(architecture).save_pretrained(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    report = tq.quantize_(expected, format)
    model, info = load(tmp_path, format, dtype=dtype, output_loading_info=True)
    assert not any(info.values())
    assert model.hf_quantizer.report == report
    assert formats(model) == formats(expected)
    assert list(map(type, model.modules())) == list(map(type, expected.modules()))
    assert not any(module.training for module in model.modules())
    assert_same(logits(model), logits(expected))


def test_one_float_weight_is_alive_at_a_time(tmp_path, monkeypatch):
    tiny_model("mixtral").save_pretrained(tmp_path)
    seen, alive = [], []

    def watching(weight, format):
        seen.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(storage() is not None for storage in seen))
        return tq.quantize(weight, format)

    monkeypatch.setattr(loading, "quantize", watching)
    load(tmp_path, dtype=torch.bfloat16)  # the cast makes each weight a copy of the file's
    assert alive == [1] * (2 * (4 + 2) + 1)


def test_modules_are_left_out_by_whole_parts_of_their_path(llama):
    found = formats(load(llama, left_out=["layers.0", "self_attn.q_proj", "lm_head"]))
    assert sorted(name.split(".")[-2] for name in found if found[name]) == [
        f"{part}_proj" for part in ("down", "gate", "k", "o", "up", "v")
    ]
    with pytest.raises(ValueError, match="'proj', which is no part of the path"):
        load(llama, left_out=["proj"])


@pytest.mark.parametrize(("keep", "factor"), [(True, 1), (True, 2), (False, 1)])
def test_a_checkpoint_may_hold_either_tied_weight_or_both(keep, factor, llama):
    def change(tensors):
        take = tensors.get if keep else tensors.pop
        tensors["lm_head.weight"] = factor * take("model.embed_tokens.weight")

    before = logits(load(llama))
    edit(llama, change)
    model = load(llama)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
    assert_same(logits(model), factor * before)


def test_a_new_head_stays_in_floating_point(llama):
    model = load(llama, auto=AutoModelForSequenceClassification)
    assert type(model.score) is torch.nn.Linear and model.score.weight.requires_grad
    assert model.hf_quantizer.report.layers[-1].format is None
    assert logits(model).isfinite().all()


def test_bad_weights_are_errors(llama):
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(llama, intermediate_size=32)
    edit(llama, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"cannot load model.layers.1.mlp.up_proj.weight: .*NaN"):
        load(llama)


def test_bad_arguments_are_errors(llama):
    with pytest.raises(ValueError, match="format must be one of"):
        TorchqkernConfig("q4_k_xl")
    with pytest.raises(TypeError, match="must be a list of names, got 'lm_head'"):
        TorchqkernConfig("fp6", modules_to_not_convert="lm_head")
    with pytest.raises(TypeError, match="dtype must be float32, bfloat16 or float16"):
        load(llama, dtype=torch.float64)
    with pytest.raises(ValueError, match="on one device, got cpu and disk"):
        load(llama, device_map={"model": "cpu", "lm_head": "disk"})


@pytest.mark.parametrize("device_map", ["cpu", "auto", pytest.param("cuda", marks=needs_cuda)])
def test_a_device_map_with_one_device(device_map, llama, tmp_path):
    options = {"device_map": device_map, "use_kernels": False}  # the hub's would round otherwise
    model = load(llama, "fp6", **options)
    assert_same(logits(model), logits(load(llama, "fp6").to(model.device)))
    model.save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **options)
    assert_same(logits(again), logits(model))


def test_loading_for_a_gpu_does_not_need_the_hubs_kernels(llama, monkeypatch):
    kernelize = transformers.modeling_utils.kernelize
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(
        transformers.modeling_utils,
        "kernelize",
        lambda model, device_map: kernelize(model, device_map={"": "cuda"}),
    )
    with pytest.warns(UserWarning, match="runs without the hub's kernels"):
        model = load(llama)
    assert_same(logits(model.train().eval()), logits(load(llama, use_kernels=False)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_weights(clone, llama, tmp_path):
    other = clone(load(llama))
    other.model.norm.weight.data *= 2
    other.save_pretrained(tmp_path / "copy")
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "copy")), logits(other))
