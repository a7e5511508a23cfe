"""One captured decode step of a whole model serves the steps after it, as docs/cuda.md says."""

import pytest
import torch
import transformers
from backends import only
from recording import RecordedGraph
from support import assert_near, every_kv_format
from tiny_models import ARCHITECTURES, tiny_model

import torchqkern as tq
from torchqkern._kv import step
from torchqkern.hf import QuantCache, optimize_
from torchqkern.hf._replay import DecoderForward, arm


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_one_graph_serves_every_step_of_a_static_cache(architecture, device):
    slides = architecture in ("gemma2", "gpt_oss")
    model = tiny_model(architecture, **{"sliding_window": 6} if slides else {})
    model.set_attn_implementation("torchqkern")
    tq.quantize_(model, "fp6", head="fp6")
    tokens = torch.arange(12, device=device)[None]
    expected = model.to(device)(tokens).logits

    if slides:  # StaticCache would count the positions of those layers on the host
        cache = transformers.Cache(layers=[transformers.StaticLayer(12) for _ in range(2)])
    else:
        cache = transformers.StaticCache(model.config, max_cache_len=12)
    for part in tokens[:, :4].split(3, 1):
        model(part, cache=cache)
    token = tokens[:, 4:5].clone()
    on_cuda = device.type == "cuda"
    graph = torch.cuda.CUDAGraph() if on_cuda else RecordedGraph()
    with torch.cuda.graph(graph) if on_cuda else graph:
        logits = model(token, cache=cache).logits
    if on_cuda:  # where capturing runs nothing
        graph.replay()
    for position in range(5, 12):
        token.copy_(tokens[:, position, None])
        graph.replay()
        assert_near(logits[:, 0], expected[:, position], slack=10)


def sliding_model(architecture, device, is_fused=False):
    options = {"sliding_window": 6} if architecture in ("gemma2", "gpt_oss", "mixtral") else {}
    model = tiny_model(architecture, **options)
    model.set_attn_implementation("torchqkern")
    tq.quantize_(model, "fp6", head="fp6")
    if is_fused:
        optimize_(model)
    return model.to(device)


class Twins:
    """Two caches with one prompt: one takes recorded steps, and the other ordinary ones."""

    def __init__(self, model, formats=("f32", "f32"), padding=0, prompt=4):
        self.model = model
        DecoderForward.install(model.model)
        self.caches = [QuantCache(model.config, *formats) for _ in range(2)]
        self.mask = torch.ones(2, 0, dtype=torch.int64, device=model.device)
        self.is_padded = padding > 0
        assert arm(self.caches[0], model.device)
        self.feed(prompt, padding)

    def inputs(self, count, padding=0):
        self.mask = torch.nn.functional.pad(self.mask, (0, count), value=1)
        self.mask[0, :padding] = 0
        positions = (self.mask.cumsum(1) - 1).clamp_min(0)[:, -count:]
        tokens = torch.randint(256, (2, count), device=self.model.device)
        mask = {"attention_mask": self.mask, "position_ids": positions} if self.is_padded else {}
        return {"input_ids": tokens} | mask

    def feed(self, count, padding=0):
        inputs = self.inputs(count, padding)
        ours, theirs = (self.model(**inputs, cache=cache).logits for cache in self.caches)
        assert_near(ours, theirs, slack=10)

    def decode(self, steps, slack=10):
        for _ in range(steps):
            inputs = self.inputs(1)
            expected = self.model(**inputs, cache=self.caches[1]).logits
            assert_near(self.model(**inputs, cache=self.caches[0]).logits, expected, slack=slack)
        assert self.caches[0].get_seq_length() == self.mask.shape[1]

    def crop(self, count):
        self.mask = self.mask[:, : self.mask.shape[1] - count]
        for cache in self.caches:
            cache.crop(-count)


@every_kv_format
@pytest.mark.parametrize("is_fused", [False, True])
@torch.no_grad()
def test_one_recording_serves_every_step_in_each_format(format, is_fused, device, recordings):
    twins = Twins(sliding_model("gemma2", device, is_fused), (format, format), padding=2)
    # The window's block holds 10 rows. A last bit can move a code of the cache.
    twins.decode(24, slack=10 if format == "f32" else 2000)
    assert len(recordings) == 1 and twins.caches[0].layers[0].rows.pool.block_size == 10


@only(lambda backend: backend.kind == "cuda")
@torch.no_grad()
def test_a_recording_of_the_cuda_kernels_goes_round_its_window(backend, recordings):
    twins = Twins(sliding_model("gemma2", "cpu", True), ("q8_0", "q4_0"), 2, prompt=9)
    twins.decode(6, slack=2000)
    assert len(recordings) == 1 and twins.caches[0].layers[0].rows.end > 10


@pytest.mark.parametrize("padding", [0, 9])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_growth_records_again_by_itself(architecture, padding, device, monkeypatch, recordings):
    monkeypatch.setattr(step, "MIN_CAPACITY", 1)
    monkeypatch.setattr(step, "_RING_STEPS", 12)
    twins = Twins(sliding_model(architecture, device), padding=padding, prompt=11)
    twins.decode(11)
    assert len(recordings) == 1
    twins.decode(4)
    assert len(recordings) == 2


@pytest.mark.parametrize("is_fused", [False, True])
@torch.no_grad()
def test_recorded_steps_mix_with_all_else_that_a_cache_does(is_fused, recordings):
    twins = Twins(sliding_model("gemma2", "cpu", is_fused), prompt=30)
    twins.decode(13)
    for ours, theirs in zip(*(cache.layers for cache in twins.caches), strict=True):
        assert_near(ours.keys, theirs.keys)
    twins.crop(1)
    twins.decode(2)
    assert len(recordings) == 1
    twins.feed(3)
    twins.decode(2)
    for cache in twins.caches:
        cache.reorder_cache(torch.tensor([1, 1]))
        cache.activate_past_recording()
    twins.decode(12)
    twins.crop(11)
    twins.decode(2)
    for cache in twins.caches:
        cache.reset()
    twins.mask = twins.mask[:, :0]
    twins.feed(2)
    twins.decode(2)


@torch.no_grad()
def test_a_mask_that_no_step_can_hold_takes_ordinary_steps(recordings):
    """With a window of the same size, nothing tells which of the two a mask is."""
    sizes = {"attention_chunk_size": 4, "intermediate_size_mlp": 64, "num_local_experts": 2}
    model = tiny_model("llama4_text", sliding_window=4, **sizes)
    model.set_attn_implementation("torchqkern")
    twins = Twins(model)
    with pytest.warns(match="without a CUDA graph, and so more slowly"):
        twins.decode(3)
    assert not recordings


def _kv_cache_calls():
    rows, cache = torch.randn(1, 1, 2, 32), tq.KVCache(1, 1, 32, capacity=8)
    cache.append(rows, rows)
    return lambda: cache.append(rows, rows), lambda: cache.attend(rows)


def _paged_calls():
    rows, pool = torch.randn(2, 1, 32), tq.PagedKVCache(1, 32, max_bytes=1 << 14)
    pool.append([0], rows, rows)
    return lambda: pool.append([0], rows, rows), lambda: pool.attend([0], rows)


def _model_calls(make_cache, implementation="torchqkern"):
    model = sliding_model("gemma2", torch.device("cpu"))
    model.set_attn_implementation(implementation)
    cache, token = make_cache(model.config), torch.ones(1, 1, dtype=torch.int64)
    model(token, cache=cache)
    return [lambda: model(token, cache=cache)]


@pytest.mark.parametrize(
    "make_calls",
    [
        _kv_cache_calls,
        _paged_calls,
        lambda: _model_calls(QuantCache),
        lambda: _model_calls(lambda config: QuantCache(config, "f32", "f32"), "eager"),
        lambda: _model_calls(lambda config: transformers.StaticCache(config, 12)),
        lambda: _model_calls(lambda config: transformers.DynamicCache(config=config)),
    ],
)
@torch.no_grad()
def test_capturing_a_position_that_the_host_counts_is_refused(make_calls, monkeypatch):
    calls = make_calls()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    for call in calls:
        with pytest.raises(RuntimeError, match="counts its positions on the host"):
            call()
