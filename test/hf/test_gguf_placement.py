"""Where load_gguf puts a model, and that it is optimized there. "meta" stands in for a GPU."""

import pytest
import torch
from gguf_files import small_model, write_model
from support import assert_same

import torchqkern as tq
from torchqkern.hf import QuantCache, load_gguf

IDS = torch.arange(3, 13)[None]


@pytest.fixture
def moe(tmp_path):
    write_model(tmp_path / "model.gguf", small_model("qwen2_moe"))
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("options", "is_optimized"),
    [({}, True), ({"optimize": False}, False), ({"attn_implementation": "eager"}, False)],
)
def test_a_model_is_optimized_unless_told_otherwise(moe, options, is_optimized):
    model = load_gguf(moe, **options)
    cache = model.generate(IDS, max_new_tokens=2, return_dict_in_generate=True).cache
    fused = getattr(model.model.layers[0].forward, "fused", None)
    assert (type(cache) is QuantCache) == is_optimized == (fused is not None and not fused.obstacle)
    assert model.config._attn_implementation == options.get("attn_implementation", "torchqkern")


@pytest.mark.parametrize("cpu_moe", [False, True])
def test_each_weight_is_packed_where_it_will_lie(moe, cpu_moe, monkeypatch):
    packed_on, from_ggml = [], tq.QuantTensor.from_ggml

    def watching(blocks, *rest):
        packed_on.append((blocks.dim() == 3 and cpu_moe, blocks.is_cpu))
        return from_ggml(blocks, *rest)

    monkeypatch.setattr(tq.QuantTensor, "from_ggml", watching)
    model = load_gguf(moe, device="meta", cpu_moe=cpu_moe)
    assert packed_on and all(stays == is_cpu for stays, is_cpu in packed_on)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        assert tensor.is_cpu == (cpu_moe and ".experts." in name), name
    assert model.model.layers[0].mlp.experts.keep_on_cpu == cpu_moe


@torch.no_grad()
def test_loading_to_a_device_gives_what_moving_there_does(moe, device):
    models = load_gguf(moe, device=device), load_gguf(moe).to(device)
    assert_same(*(model(IDS.to(device)).logits for model in models))


def test_what_cannot_be_placed_is_said(moe, tmp_path):
    with pytest.raises(ValueError, match="must be on cpu, cuda, mps or meta"):
        load_gguf(moe, device="xpu")
    write_model(tmp_path / "dense.gguf", small_model())
    with pytest.warns(match="has no experts"):
        load_gguf(tmp_path / "dense.gguf", cpu_moe=True)
    write_model(tmp_path / "float.gguf", small_model("mixtral"), "f16")
    with pytest.raises(ValueError, match=r"cpu_moe keeps quantized experts.*is in F16"):
        load_gguf(tmp_path / "float.gguf", device="meta", cpu_moe=True)
