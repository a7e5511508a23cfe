"""What is attached to a transformers model neither keeps it alive nor changes other models."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gguf_files import small_model, write_model
from support import assert_same
from tiny_models import logits, tiny_model
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import torchqkern as tq
from torchqkern.hf import QuantCache, TorchqkernConfig, load_gguf, optimize_


def quantized(model_type="llama"):
    model = tiny_model(model_type)
    tq.quantize_(model, "q8_0")
    return model


def made(way, folder):
    if way == "load_gguf":
        return load_gguf(write_model(folder / "model.gguf", small_model("granitemoe")))
    if way == "quantize_":
        return quantized("granitemoe")
    (quantized if way == "saved" else tiny_model)("granitemoe").save_pretrained(folder)
    options = {} if way == "saved" else {"quantization_config": TorchqkernConfig("q8_0")}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("way", ["quantize_", "load_gguf", "config", "saved"])
def test_del_frees_the_weights_at_once(way, tmp_path):
    model = made(way, tmp_path)
    optimize_(model)
    model.generate(torch.tensor([[3, 4]]), cache=QuantCache(model.config), max_new_tokens=2)
    model.save_pretrained(tmp_path / "again")
    held = {n: weakref.ref(p._packed) for n, p in model.named_parameters() if hasattr(p, "format")}
    del model
    assert held and [name for name, packed in held.items() if packed() is not None] == []


@pytest.mark.usefixtures("no_collector")
def test_quantize_frees_the_float_weights_at_once():
    model = tiny_model("mixtral")
    floats = [weakref.ref(p) for name, p in model.named_parameters() if "_proj" in name]
    tq.quantize_(model, "q8_0")
    assert floats and all(weight() is None for weight in floats)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_model_that_nothing_names_is_saved_and_then_freed(duplicate, tmp_path):
    model = quantized()
    copies = [duplicate(model)]
    packed = weakref.ref(copies[0].lm_head.weight._packed)
    copies.pop().save_pretrained(tmp_path)
    assert packed() is None
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_layers_outside_transformers_cost_no_search(monkeypatch):
    monkeypatch.delattr(gc, "get_referrers")
    model = torch.nn.Sequential(torch.nn.Linear(32, 32))
    tq.quantize_(model, "q8_0")
    model.append(tq.nn.QuantLinear(model[0].weight))
    assert model[1].weight.format == "q8_0"


def test_threads_quantize_parts_of_their_own_models():
    def work(_):
        model = tiny_model(num_hidden_layers=1)
        tq.quantize_(model.model.layers[0].mlp, "q8_0")
        return "save_pretrained" in vars(model)

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(16)))
    finally:
        sys.setswitchinterval(usual)


def test_transformers_classes_stay_as_they_are():
    model = quantized()
    assert type(model) is LlamaForCausalLM
    for cls in LlamaForCausalLM.__mro__:
        added = [getattr(value, "__module__", None) or "" for value in vars(cls).values()]
        assert not any(module.startswith("torchqkern") for module in added)


def test_a_subclass_with_its_own_save_pretrained_runs_it_once(tmp_path):
    calls = []

    class Counting(LlamaForCausalLM):
        def save_pretrained(self, save_directory, **options):
            calls.append(save_directory)
            super().save_pretrained(save_directory, **options)

    model = Counting(quantized().config)
    model.save_pretrained(tmp_path)
    assert calls == [tmp_path]
    tq.quantize_(model, "q8_0")
    model.save_pretrained(tmp_path)
    assert len(calls) == 2
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model.eval()))


def test_a_subclass_is_given_its_own_arguments(tmp_path):
    calls = []

    class Tagging(LlamaForCausalLM):
        def save_pretrained(self, save_directory, tag=None, state_dict=None, **options):
            calls.append((tag, options["max_shard_size"]))
            super().save_pretrained(save_directory, state_dict=state_dict, **options)

    class Passing(Tagging):
        def save_pretrained(self, *args, **options):
            super().save_pretrained(*args, **options)

    for cls, tag in [(Tagging, ["best"]), (Passing, [])]:
        model = cls(quantized().config).eval()
        tq.quantize_(model, "q8_0")
        model.save_pretrained(tmp_path, *tag, max_shard_size="1GB")
        assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))
    assert calls == [("best", "1GB"), (None, "1GB")]


def test_a_subclass_that_takes_few_arguments_can_be_saved(tmp_path):
    class Narrow(LlamaForCausalLM):
        def save_pretrained(self, save_directory, state_dict=None):
            super().save_pretrained(save_directory, state_dict=state_dict)

    model = Narrow(quantized().config).eval()
    tq.quantize_(model, "q8_0")
    model.save_pretrained(tmp_path)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))
