"""from_pretrained with a TorchqkernConfig, and adapters on top."""

import copy
import pickle
import weakref

import peft
import pytest
import torch
from gguf_files import small_model, write_model
from safetensors.torch import load_file, save_file
from support import assert_same, needs_cuda
from tiny_models import ARCHITECTURES, formats, logits, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import torchqkern as tq
from torchqkern.hf import TorchqkernConfig, load_gguf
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
        TorchqkernConfig("q4_k_m")
    with pytest.raises(TypeError, match="must be a list of names, got 'lm_head'"):
        TorchqkernConfig("fp6", modules_to_not_convert="lm_head")
    with pytest.raises(TypeError, match="dtype must be float32, bfloat16 or float16"):
        load(llama, dtype=torch.float64)
    with pytest.raises(ValueError, match="on one device, got cpu and disk"):
        load(llama, device_map={"model": "cpu", "lm_head": "disk"})


@pytest.mark.parametrize("device_map", ["cpu", "auto", pytest.param("cuda", marks=needs_cuda)])
def test_a_device_map_with_one_device(device_map, llama, tmp_path):
    model = load(llama, "fp6", device_map=device_map)
    assert_same(logits(model), logits(load(llama, "fp6").to(model.device)))
    model.save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", device_map=device_map)
    assert_same(logits(again), logits(model))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_weights(clone, llama, tmp_path):
    other = clone(load(llama))
    other.model.norm.weight.data *= 2
    other.save_pretrained(tmp_path / "copy")
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "copy")), logits(other))


def lora(**options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **options)


def test_lora_trains_and_its_adapter_reloads(llama, tmp_path):
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(load(llama)), lora())
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    ids, losses = torch.randint(256, (2, 12)), []
    for _ in range(8):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(llama), tmp_path / "adapter")
    assert_same(logits(again), logits(model.eval()))


def test_an_adapter_added_by_transformers_is_saved_alone(llama, tmp_path):
    load(llama).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.add_adapter(lora(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")), logits(model))


@pytest.mark.parametrize("target", ["q_proj", "embed_tokens"])
def test_lora_on_a_gguf_model_has_gradients_and_is_not_merged(target, tmp_path):
    base = load_gguf(write_model(tmp_path / "model.gguf", small_model("mixtral")))
    config = peft.LoraConfig(r=4, target_modules=[target], init_lora_weights=False)
    model, ids = peft.get_peft_model(base, config), torch.arange(8)[None]
    before = logits(model)
    model(ids, labels=ids).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    with pytest.raises(NotImplementedError, match="QuantTensor does not support"):
        model.merge_adapter()
    assert_same(logits(model), before)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_raises_and_leaves_the_adapter_working(safe_merge, llama):
    model = peft.get_peft_model(load(llama), lora(init_lora_weights=False))
    before = logits(model)
    with pytest.raises(NotImplementedError, match="QuantTensor does not support"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_same(logits(model), before)
