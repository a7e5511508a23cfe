"""The fused decoder on the CUDA kernels, under emulation: its logits, and what a layer launches."""

import copy

import pytest
import torch
from gguf_files import MODELS, small_model
from hybrid_files import hybrid_model
from simt.emulator import emulated

import torchqkern as tq
from torchqkern.cli._check import relative_error
from torchqkern.hf import QuantCache, _replay, optimize_
from torchqkern.hf.decoder.composed import ComposedLayer

pytestmark = pytest.mark.emulated
IDS = torch.arange(3, 23).view(2, 10)
MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe")


@pytest.fixture
def emulator():
    with torch.no_grad():
        yield emulated("H100")


def pair(model_type, emulator, dtype, make=small_model, **options):
    """Stock layers in FP32, and fused ones with weights in CUDA's layout."""
    fast = make(model_type, head_dim=32, num_hidden_layers=2, **options).to(dtype)
    stock = copy.deepcopy(fast)
    tq.quantize_(stock, "q8_0")
    with emulator.running():
        tq.quantize_(fast, "q8_0")
        optimize_(fast)
    for module in stock.modules():
        if hasattr(module, "activations"):
            module.activations = "float"
    return stock.float(), fast


def armed_cache(model, format):
    cache = QuantCache(model.config, format, format)
    assert _replay.arm(cache, model.device)
    return cache


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [*((name, "f16") for name in MODELS), *((name, "f32") for name in MIXTURES)],
)
def test_a_prompt_and_replayed_steps_give_the_stock_logits(model_type, dtype, emulator, recordings):
    """FP16 may tip a close choice of experts, so there every expert is chosen."""
    is_wide = dtype == "f32"
    options = {"num_experts_per_tok": 4} if model_type in MIXTURES and not is_wide else {}
    stock, fast = pair(model_type, emulator, torch.float32 if is_wide else torch.float16, **options)
    cache = armed_cache(fast, dtype)
    with emulator.running():
        parts = [fast(ids, cache=cache).logits for ids in IDS.split([7, 1, 1, 1], 1)]
    assert relative_error(torch.cat(parts, 1), stock(IDS).logits) < (2e-5 if is_wide else 4e-3)
    assert (len(recordings), recordings.replays) == (1, 2)


@pytest.mark.parametrize("format", ["bf16", "q8_0"])
@pytest.mark.parametrize("model_type", MODELS)
def test_the_launches_of_a_layer(model_type, format, emulator, recordings, monkeypatch):
    _, fast = pair(model_type, emulator, torch.bfloat16)
    cache, layers, run = armed_cache(fast, format), [], ComposedLayer.run

    def counted(*arguments):
        first, result = len(launches), run(*arguments)
        layers.append(launches[first:])
        return result

    with emulator.running():
        fast(IDS[:1, :3], cache=cache)
    monkeypatch.setattr(ComposedLayer, "run", counted)
    monkeypatch.setattr(recordings, "on_the_cpu", lambda step: (step(), step))
    with emulator.launches() as launches:
        fast(IDS[:1, 3:4], cache=cache)
    assert len(layers) == 2
    for layer in layers:
        assert {launch.kind for launch in layer} == {"early"}, layer
        assert len(layer) <= (11 if model_type in MIXTURES else 8), layer


@pytest.mark.parametrize(("model_type", "ops"), [("qwen3_5_text", 7), ("lfm2", 5)])
def test_a_recurrent_layer_is_a_few_launches_and_replays(model_type, ops, emulator, recordings):
    stock, fast = pair(model_type, emulator, torch.float16, hybrid_model)
    cache, ids = armed_cache(fast, "f16"), IDS[:1, :6]
    with emulator.running():
        parts = [fast(part, cache=cache).logits for part in ids.split([3, 1, 1, 1], 1)]
    assert relative_error(torch.cat(parts, 1), stock(ids).logits) < 6e-3
    assert (len(recordings), recordings.replays) == (1, 3)
    x = torch.randn(1, 1, 64).half()
    with emulator.launches() as launches:
        fast.model.layers[0](x, position_embeddings=None, cache=cache)
    # torch's own counts the cache's tokens.
    assert sorted(launch.kind for launch in launches) == ["early"] * ops + ["torch"], launches


def test_llama4_is_replayed_past_its_chunk(emulator, recordings):
    options = {"layer_types": ["chunked_attention", "full_attention"], "no_rope_layers": [1, 0]}
    stock, fast = pair("llama4_text", emulator, torch.float32, floor_scale=2, **options)
    cache, ids = armed_cache(fast, "f32"), IDS[:1, :6]
    with emulator.running():
        parts = [fast(part, cache=cache).logits for part in ids.split([3, 1, 1, 1], 1)]
    assert relative_error(torch.cat(parts, 1), stock(ids).logits) < 2e-5
    assert (len(recordings), recordings.replays) == (1, 2)
