"""`generate` on a model from optimize_: its default cache, and a graph for each token."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from gguf_files import MODELS, small_model
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from recording import RecordedGraph
from support import assert_near, assert_same, every_dtype
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.generation.utils import DeferredStopCheck

import torchqkern as tq
from torchqkern.cli._engine import Engine
from torchqkern.hf import QuantCache, optimize_

IDS = torch.arange(3, 23).view(2, 10)
PADDED = {"attention_mask": (torch.arange(10) >= torch.tensor([[3], [0]])).long()}
TOKENS = 8


def pair(model_type="llama", **options):
    stock = small_model(model_type, **options)
    stock.generation_config.eos_token_id, stock.generation_config.pad_token_id = None, 1
    tq.quantize_(stock, "fp6", head="fp6")
    fast = copy.deepcopy(stock)
    optimize_(fast)
    return stock, fast


def generate(model, ids=IDS, **options):
    torch.manual_seed(1)
    defaults = {"max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(input_ids=ids, **defaults | options)


def assert_alike(result, expected):
    assert_same(result.sequences, expected.sequences)
    assert_near(torch.stack(result.logits), torch.stack(expected.logits), slack=10)


@every_dtype
def test_the_default_cache_is_ours_in_the_models_dtype(dtype):
    cache = generate(pair()[1].to(dtype), max_new_tokens=2).cache
    assert type(cache) is QuantCache and cache.layers[0].keys.dtype == dtype


def test_a_cache_that_is_asked_for_is_used(recordings):
    stock, fast = pair()
    for options in ({"cache_implementation": "static"}, {"cache": transformers.DynamicCache()}):
        result = generate(fast, **options)
        assert not isinstance(result.cache, QuantCache)
        assert_alike(result, generate(stock))
    assert generate(fast, use_cache=False).cache is None
    generate(fast, disable_compile=True)
    assert not recordings


@pytest.mark.parametrize("model_type", MODELS)
def test_each_architecture_replays_one_graph_a_token(model_type, recordings):
    stock, fast = pair(model_type)
    assert_alike(generate(fast, **PADDED), generate(stock, **PADDED))
    assert (len(recordings), recordings.replays) == (1, TOKENS - 2)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 9, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"num_beams": 3, **PADDED},
        {"num_beams": 2, "do_sample": True},
        {"prefill_chunk_size": 4},
    ],
)
def test_ways_of_decoding_keep_their_meaning(options, recordings):
    stock, fast = pair("gemma2", sliding_window=4)
    assert_alike(generate(fast, **options), generate(stock, **options))
    assert len(recordings) == 1 and recordings.replays >= TOKENS - 2


def test_beams_take_their_keys_offsets_along(recordings):
    _, fast = pair("qwen2")
    results = [
        generate(fast, num_beams=3, cache=QuantCache(fast.config), disable_compile=is_eager)
        for is_eager in (False, True)
    ]
    assert_same(*(result.sequences for result in results))
    assert len(recordings) == 1


def test_an_assistant_keeps_its_graph_from_draft_to_draft(recordings):
    stock, fast = pair("gemma2", sliding_window=4)
    assistant = copy.deepcopy(fast)
    assistant.model.norm.weight.data += 0.3 * torch.randn(64)
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)
    result = generate(fast, IDS[:1], assistant_model=assistant, max_new_tokens=20)
    assert_alike(result, generate(stock, IDS[:1], max_new_tokens=20))
    assert recordings.replays > 2 * len(recordings) > 0


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize("is_deferred", [False, True])
def test_streamers_and_stopping_criteria(is_deferred, recordings, monkeypatch):
    """On CUDA, generate looks whether to stop one step late, and then undoes that step."""
    stock, fast = pair("gemma2", sliding_window=4)
    stop = [lambda ids, scores, **_: torch.full((len(ids),), ids.shape[1] >= 21)]
    options = {"stopping_criteria": stop, "max_new_tokens": 30}
    expected = generate(stock, streamer=(theirs := Streamer()), **options)
    if is_deferred:
        event = type("Event", (), dict.fromkeys(["record", "synchronize"], lambda self: None))
        monkeypatch.setattr(torch, "Event", lambda **_: event())
        monkeypatch.setattr(DeferredStopCheck, "is_supported", lambda *_, **o: o["is_compiled"])
    result = generate(fast, streamer=(ours := Streamer()), **options)
    assert_alike(result, expected)
    assert ours == theirs and result.cache.get_seq_length() == 20
    assert (len(recordings), recordings.replays) == (1, 9 + is_deferred)
    assert_alike(generate(fast, result.sequences, cache=result.cache), generate(stock, expected[0]))


def projection(model):
    return model.get_decoder().layers[1].mlp.down_proj


def negate(model):
    return -projection(model).weight.dequantize()


CHANGES = {
    "copy": lambda m: projection(m).weight.copy_(negate(m)),
    "data": lambda m: setattr(projection(m).weight, "data", tq.quantize(negate(m), "fp5")),
    "plain data": lambda m: setattr(m.model.norm.weight, "data", -m.model.norm.weight),
    "module": lambda m: setattr(m.model.layers[0], "input_layernorm", torch.nn.Identity()),
    "setting": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 2.0),
    "hook": lambda m: projection(m).register_forward_hook(lambda _, __, y: -y),
    "adapter": lambda m: get_peft_model(m, LORA).eval(),
}
LORA = LoraConfig(target_modules=["down_proj", "v_proj"], init_lora_weights=False, lora_alpha=64)


def changing(model, change):
    """Options with which the model is changed between two tokens."""

    def process(ids, scores):
        if ids.shape[1] == 13:
            change(model)
        return scores

    return {"logits_processor": [process]}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_tokens_is_not_missed(name, recordings, recwarn):
    stock, fast = pair()
    before = generate(stock)
    result, expected = (generate(m, **changing(m, CHANGES[name])) for m in (fast, stock))
    assert_alike(result, expected)
    assert not torch.allclose(result.logits[-1], before.logits[-1], atol=0.01)
    assert len(recordings) == 1 + (name not in ("copy", "hook"))  # a graph sees a copy by itself
    reasons = [str(w.message).rpartition(": ")[2] for w in recwarn if "graph" in str(w.message)]
    assert reasons == ["layers.1.mlp.down_proj has a hook"] * (name == "hook")


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: projection(m).scale_layer(3.0),
    ],
)
def test_an_adapter_runs_in_the_graph_and_its_settings_are_followed(change, recordings):
    models = [(torch.manual_seed(0), get_peft_model(m, LORA).eval())[1] for m in pair()]
    assert_alike(*(generate(m, **changing(m, change)) for m in models))
    assert len(recordings) == 2


def test_prefix_tuning_brings_its_own_cache_and_nothing_is_compiled(recordings, monkeypatch):
    monkeypatch.delattr(torch, "compile")
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    models = [(torch.manual_seed(0), get_peft_model(m, config).eval())[1] for m in pair()]
    assert_alike(*(generate(m, **PADDED) for m in models))


def test_dropout_that_is_on_is_not_recorded(recordings):
    tuned = get_peft_model(pair()[1], LoraConfig(target_modules=["v_proj"], lora_dropout=0.1))
    tuned.eval().get_decoder().layers[0].self_attn.v_proj.train()
    with pytest.warns(UserWarning, match="lora_dropout.default is in training mode"):
        generate(tuned)
    assert not recordings


@pytest.mark.parametrize("removed", [1, 2])
def test_a_model_that_has_lost_a_layer_generates(removed, recordings):
    stock, fast = pair(num_hidden_layers=3)
    del stock.model.layers[removed], fast.model.layers[removed]
    assert_alike(generate(fast), generate(stock))


def test_a_cache_with_a_layer_unused_is_not_recorded(recordings):
    stock, fast = pair(num_hidden_layers=3)
    del stock.model.layers[1], fast.model.layers[1]
    with pytest.warns(UserWarning, match="leaves a layer of the cache unused"):
        assert_alike(generate(fast, cache=QuantCache(fast.config, "f32", "f32")), generate(stock))


def interrupt(model, cache):
    """Gives the tokens so far, and the exception, which a notebook keeps with its frames."""

    def process(ids, scores):
        if ids.shape[1] == 13:
            raise KeyboardInterrupt(torch.cat([ids, IDS[:, :1]], 1).tolist())
        return scores

    try:
        generate(model, cache=cache, logits_processor=[process])
    except KeyboardInterrupt as error:
        return torch.tensor(error.args[0]), [error]


def test_the_end_of_an_interrupted_call_leaves_the_next_its_graph(recordings, monkeypatch):
    monkeypatch.delattr(torch, "compile")
    stock, fast = pair()
    ids, kept = interrupt(fast, cache := QuantCache(fast.config, "f32", "f32"))
    recordings.replays = 0

    def forget(ids, scores):
        if kept:
            kept.clear()
            gc.collect()
        return scores

    assert_alike(generate(fast, ids, cache=cache, logits_processor=[forget]), generate(stock, ids))
    assert recordings.replays >= TOKENS - 2 and cache.replay is None


@torch.no_grad()
def test_a_cache_goes_on_outside_the_inference_mode_that_was_interrupted(recordings):
    stock, fast = pair()
    with torch.inference_mode():
        ids, _kept = interrupt(fast, cache := QuantCache(fast.config, "f32", "f32"))
    logits = fast(ids[:, 13:], cache=cache).logits
    assert_near(logits, stock(ids).logits[:, 13:], slack=10)


def test_what_a_graph_cannot_give_takes_the_layers(recordings):
    stock, fast = pair()
    ours, theirs = (generate(m, output_hidden_states=True).hidden_states for m in (fast, stock))
    assert_near(ours[-1][1], theirs[-1][1], slack=10)
    assert not recordings
    generate(fast)
    assert len(recordings) == 1


def test_a_returned_cache_holds_neither_graph_nor_weights(recordings):
    _, fast = pair()
    gc.disable()
    try:
        cache = generate(fast).cache
        packed = weakref.ref(projection(fast).weight._packed)
        del fast
        assert recordings and cache.replay is None and packed() is None
    finally:
        gc.enable()


def test_the_calls_outside_the_graph_do_not_grow_with_the_layers(recordings, monkeypatch):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func)
            return func(*args, **kwargs or {})

    def step_calls(ids, scores):
        counts.append(len(calls))
        return scores

    monkeypatch.setattr(RecordedGraph, "replay", lambda graph: None)
    steps = []
    for layers in (2, 6):
        calls, counts, (_, fast) = [], [], pair("gemma2", num_hidden_layers=layers)
        with Counter():
            generate(fast, logits_processor=[step_calls], **PADDED)
        steps.append(counts[-1] - counts[-2])
    assert 0 < steps[0] == steps[1] < 80


def test_the_command_lines_engine_replays_too(recordings):
    logits = []
    for model in pair():
        engine = Engine(model, None, None, 4)
        with torch.inference_mode():
            parts = [engine.forward(ids) for ids in IDS[0, :7].split([4, 1, 1, 1])]
            parts += [engine.snapshot().forward(IDS[1, :1]), engine.forward(IDS[1, :1])]
        logits.append(torch.cat(parts))
    assert_near(*logits, slack=10)
    assert recordings.replays == 3
