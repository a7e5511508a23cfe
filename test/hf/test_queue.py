"""A decode step on the CPU is one native call, and nothing that looks between layers can tell."""

import copy
import gc
import weakref

import pytest
import torch
from gguf_files import MODELS, small_model
from peft import LoraConfig, get_peft_model
from support import assert_same, threads
from transformers import TextIteratorStreamer, TextStreamer

import torchqkern as tq
from torchqkern._architectures.base import Architecture
from torchqkern._kv.pool import Pool
from torchqkern.cli._engine import Engine
from torchqkern.hf import QuantCache, optimize_
from torchqkern.hf.decoder import queue, shortcut, twin
from torchqkern.hf.decoder.reader import Reader

IDS = torch.arange(3, 27).view(2, 12)
MASK = torch.ones_like(IDS).index_put((torch.tensor(0), torch.arange(3)), torch.tensor(0))


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Gains an item at each native call of whole layers."""
    made, run = [], queue._run_layers
    monkeypatch.setattr(queue, "_run_layers", lambda *a: made.append(1) or run(*a))
    return made


def model_of(model_type="llama", dtype=torch.float32, **options):
    model = small_model(model_type, head_dim=32, **options).to(dtype)
    tq.quantize_(model, "q4_0")
    optimize_(model)
    return model


def decoded(model, formats=("f32", "f32"), **options):
    """The logits of three steps after a prompt, the second of two tokens."""
    cache, logits = QuantCache(model.config, *formats), []
    for start, end in ((0, 8), (8, 9), (9, 11), (11, 12)):
        output = model(IDS[:, start:end], MASK[:, :end], cache=cache, **options)
        logits.append(output.logits)
    assert cache.get_seq_length() == 12
    return torch.cat(logits[1:], 1)


def one_by_one(model, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(twin, "MOST_TOKENS", 0)
        return decoded(model, *args)


@pytest.mark.parametrize("model_type", MODELS)
def test_each_architecture_gives_the_bits_of_its_layers_one_by_one(model_type, calls):
    model = model_of(model_type)
    expected = one_by_one(model)
    assert not calls
    assert_same(decoded(model), expected)
    assert len(calls) == 3 * all(layer.forward.fused.whole for layer in model.model.layers)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("formats", [("q8_0", "q4_0"), ("bf16", "q8_0"), ("q4_1", "f16")])
def test_windows_softcap_and_quantized_caches(formats, dtype, calls):
    model = model_of("gemma2", dtype, sliding_window=4)
    assert_same(decoded(model, formats), one_by_one(model, formats))
    assert len(calls) == 3


def test_generate_makes_one_call_a_token(calls):
    model_of("mixtral").generate(IDS, max_new_tokens=6, min_new_tokens=6, pad_token_id=1)
    assert len(calls) == 5


def test_projections_of_three_formats_give_the_same_bits_on_any_thread_count():
    model = small_model("llama", hidden_size=512, head_dim=128)
    for name, format in (("k_proj", "q8_0"), ("v_proj", "fp6"), ("_proj", "q4_k")):
        tq.quantize_(model, format, filter=lambda module, path, name=name: path.endswith(name))
    stock = copy.deepcopy(model)
    optimize_(model)
    with threads(1):
        expected = decoded(model)
    with threads(5):
        assert_same(decoded(model), expected)
    assert torch.allclose(
        expected, stock(IDS, MASK).logits[:, 8:], atol=0.03 * expected.abs().max()
    )


@pytest.mark.parametrize("is_before", [False, True])
def test_a_hook_sees_and_changes_what_lies_between_layers(is_before, calls):
    model, seen = model_of(num_hidden_layers=5), []

    def halve(module, inputs, output=None):
        seen.append(inputs[0].clone())
        return (inputs[0] if is_before else output) / 2

    layer = model.model.layers[2]
    (layer.register_forward_pre_hook if is_before else layer.register_forward_hook)(halve)
    assert_same(decoded(model), one_by_one(model))
    assert len(calls) == 3 * 2 and len(seen) == 8
    for queued, alone in zip(seen[:4], seen[4:], strict=True):
        assert_same(queued, alone)


def test_a_layer_with_an_adapter_runs_between_two_calls(calls):
    config = LoraConfig(target_modules=["q_proj"], layers_to_transform=[2], init_lora_weights=False)
    model = get_peft_model(model_of(num_hidden_layers=5), config).eval().base_model.model
    assert_same(decoded(model), one_by_one(model))
    assert len(calls) == 3 * 2


def test_hidden_states_are_each_layers_own(calls):
    model = model_of(num_hidden_layers=3)
    cache = QuantCache(model.config, "f32", "f32")
    model(IDS[:, :11], cache=cache)
    states = model(IDS[:, 11:], cache=cache, output_hidden_states=True).hidden_states
    for got, whole in zip(states, model(IDS, output_hidden_states=True).hidden_states, strict=True):
        torch.testing.assert_close(got, whole[:, 11:], atol=0.02 * whole.abs().max(), rtol=0)
    decoded(model)
    assert len(calls) == 3  # the hooks that transformers leaves behind cost nothing


def test_a_refused_step_leaves_the_cache_as_it_was():
    model = model_of()
    cache = QuantCache(model.config)
    model(IDS[:, :8], cache=cache)
    expected = model(IDS[:, 8:9], cache=copy.deepcopy(cache)).logits
    with pytest.raises(RuntimeError, match="the cache holds a batch of 2, and got one of 1"):
        model(IDS[:1, 8:9], cache=cache)
    assert_same(model(IDS[:, 8:9], cache=cache).logits, expected)


@pytest.fixture
def looks(monkeypatch):
    """Gains an item each time a layer is looked at for changes."""
    made, look = [], Reader.is_current
    monkeypatch.setattr(Reader, "is_current", lambda self: made.append(1) or look(self))
    return made


def generated(model, count=6, **options):
    return model.generate(IDS[:1], max_new_tokens=count, eos_token_id=None, **options)


class Silent:
    def decode(self, ids):
        return ""


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"streamer": TextStreamer(Silent())}])
def test_a_plain_generate_looks_at_each_layer_once(options, looks):
    model = model_of()
    expected = generated(model, 30, **options, return_dict_in_generate=True).sequences
    assert len(looks) >= 30 * len(model.model.layers)
    looks.clear()
    assert_same(generated(model, 30, **options), expected)
    assert len(looks) == 2 * len(model.model.layers)  # and once more for the prompt


WAYS_IN = ["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer"]
WAYS_IN += ["hook on the model", "hook on the head", "method", "iterator"]


@pytest.mark.parametrize("way", WAYS_IN)
def test_what_a_users_code_changes_during_generate_counts_at_once(way, calls):
    model, seen, options = model_of(), [], {}
    projection = model.model.layers[0].mlp.down_proj

    def change(result=None):
        if len(calls) >= 2 and not projection._forward_hooks:
            projection.register_forward_hook(lambda *_: seen.append(1))
        return result

    if way == "logits_processor":
        options[way] = [lambda ids, scores: change(scores)]
    elif way == "stopping_criteria":
        options[way] = [lambda ids, scores: change(torch.tensor([False]))]
    elif way == "prefix_allowed_tokens_fn":
        options[way] = lambda *_: change([3, 4])
    elif way == "streamer":
        options[way] = type("Own", (TextStreamer,), {"put": lambda *_: change()})(Silent())
    elif way == "iterator":  # whose reader runs between any two steps
        options["streamer"] = TextIteratorStreamer(Silent())
        options["streamer"].text_queue.put = lambda *_, **__: change()
    elif way == "method":
        update = model._update_model_kwargs_for_generation
        model._update_model_kwargs_for_generation = lambda *a, **k: change(update(*a, **k))
    else:
        module = model.lm_head if way == "hook on the head" else model
        module.register_forward_hook(lambda *_: change())
    generated(model, **options)
    assert len(seen) == 3


def test_a_cache_that_generate_returns_or_is_given_follows_the_model():
    model = model_of()
    given = QuantCache(model.config)
    generated(model, cache=given)
    caches = given, generated(model, return_dict_in_generate=True).cache
    seen = []
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: seen.append(1))
    for cache in caches:
        model(IDS[:1, :1], cache=cache)
    assert len(seen) == 2


def test_generate_leaves_nothing_that_holds_the_weights():
    model = model_of()
    packed = weakref.ref(model.model.layers[0].mlp.down_proj.weight._packed)
    gc.collect()
    gc.disable()
    try:
        generated(model)
        del model
        assert packed() is None
    finally:
        gc.enable()


def test_the_command_lines_engine_looks_once_and_so_does_its_copy(looks):
    model = model_of()
    engine = Engine(model, None, None, 512)
    engine.forward(IDS[0, :8])
    other = engine.snapshot()
    looks.clear()
    for i in range(8, 12):
        assert_same(engine.forward(IDS[0, i : i + 1]), other.forward(IDS[0, i : i + 1]))
    assert len(looks) == len(model.model.layers)  # the copy's


def test_beams_hold_each_layers_rows_once(monkeypatch):
    made, alive, make = [], [], Pool.__init__

    def counted(pool, *args):
        make(pool, *args)
        made.append(weakref.ref(pool.key_rows))
        alive.append(sum(rows() is not None for rows in made))

    monkeypatch.setattr(Pool, "__init__", counted)
    generated(model_of(num_hidden_layers=5), num_beams=3)
    assert max(alive) == 5 + 1


def test_a_length_may_be_a_float_as_in_transformers():
    assert generated(model_of(), 3.0).shape[1] == IDS.shape[1] + 3


@pytest.fixture
def shortcuts(monkeypatch):
    """Gains an item at each step that leaves the model's forward out."""
    made, call = [], shortcut.Shortcut.__call__
    monkeypatch.setattr(shortcut.Shortcut, "__call__", lambda *a: made.append(1) or call(*a))
    return made


def logits_of_steps(model, is_private, positions=None):
    cache, logits = QuantCache(model.config, "q8_0", "bf16"), []
    cache.is_private = is_private
    model(IDS[:, :2], cache=cache)
    for i in range(2, 12):
        where = None if positions is None else positions + i
        logits.append(model(IDS[:, i : i + 1], position_ids=where, cache=cache).logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("positions", [None, torch.tensor([[5], [0]])])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_shortcut_gives_the_bits_of_the_models_forward(model_type, positions, shortcuts):
    model = model_of(model_type, torch.bfloat16)
    expected = logits_of_steps(model, False, positions)
    assert not shortcuts
    assert_same(logits_of_steps(model, True, positions), expected)
    assert len(shortcuts) == 9 * all(layer.forward.fused.whole for layer in model.model.layers)


@pytest.mark.parametrize("part", ["embed", "angles"])
def test_a_forward_that_is_not_as_described_keeps_running(part, shortcuts, monkeypatch):
    model, described = model_of(), getattr(Architecture, part)
    monkeypatch.setattr(Architecture, part, lambda *a: described(*a[:-1], a[-1] + 1))
    assert_same(logits_of_steps(model, True), logits_of_steps(model, False))
    assert not shortcuts


def test_generate_takes_the_shortcut_from_its_second_step(shortcuts):
    generated(model_of("gemma2", sliding_window=4), 10)
    assert len(shortcuts) == 8


@pytest.mark.parametrize("formats", [("bf16", "bf16"), ("q8_0", "q4_0")])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gemma3_text"])
def test_one_table_serves_until_the_rows_move_or_are_cropped(model_type, formats, monkeypatch):
    model = model_of(model_type, **{"sliding_window": 40} if model_type != "llama" else {})
    tokens, repeated, run = torch.randint(90, (1, 150)), [], queue.Sequel.run
    monkeypatch.setattr(queue.Sequel, "run", lambda *a: repeated.append(1) or run(*a))

    def logits(is_private):
        cache, each = QuantCache(model.config, *formats), []
        cache.is_private = is_private
        for i, ids in enumerate(tokens.split([1] * 100 + [3] + [1] * 47, 1)):
            each.append(model(ids, cache=cache).logits)
            if i in (20, 21, 25):
                cache.crop(-1)
            if i == 140:
                cache.reset()
        return torch.cat(each, 1)

    assert_same(logits(True), logits(False))
    assert len(repeated) > 90
