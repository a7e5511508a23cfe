"""`generate_batch` on the paged cache: each request gets what it gets alone."""

import copy
import gc
import threading

import pytest
import torch
from gguf_files import small_model, write_model
from peft import LoraConfig, get_peft_model
from support import assert_near, relative_error
from tiny_models import tiny_model
from transformers import (
    ContinuousBatchingConfig,
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.continuous_batching.requests import RequestState

import torchqkern as tq
from torchqkern.hf import batching, load_gguf, optimize_
from torchqkern.hf._batching.candidates import candidates
from torchqkern.hf._batching.steps import Part, Steps
from torchqkern.hf.decoder.native import NativeLayer

NEW = 5
GREEDY = GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)


def prompts(count=16, longest=45):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.linspace(1, longest, count).long()[torch.randperm(count, generator=generator)]
    return [torch.randint(2, 250, (n,), generator=generator).tolist() for n in lengths.tolist()]


def small(**options):
    """Prompts are cut into several steps, and span several blocks."""
    return ContinuousBatchingConfig(**{"page_size": 4, "max_batch_tokens": 24} | options)


def pair(model_type="llama", **options):
    stock = small_model(model_type, **options)
    tq.quantize_(stock, "fp6", head="fp6")
    fast = copy.deepcopy(stock)
    optimize_(fast)
    return stock, fast


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """transformers collects garbage after each batch."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    return pair()


class Log(list):
    """Each step's parts; and in `logits`, by request and by its length so far, what it got."""

    def __init__(self):
        self.logits, self.cache = {}, None


@pytest.fixture
def log(monkeypatch):
    seen, call = Log(), Steps.__call__

    def watching(steps, ids, parts):
        logits, seen.cache = call(steps, ids, parts), steps.cache
        seen.append(parts)
        for part, row in zip([p for p in parts if p.wants_logits], logits, strict=True):
            seen.logits[part.request_id, part.past + part.tokens] = row.clone()
        return logits

    monkeypatch.setattr(Steps, "__call__", watching)
    return seen


@torch.no_grad()
def both_logits(stock, results, log):
    """For each request: the batch's, and the stock model's on its tokens alone, with no cache."""
    pairs = []
    for name, result in results.items():
        assert result.error is None
        start, ids = len(result.prompt_ids), result.prompt_ids + result.generated_tokens
        got = torch.stack([log.logits[name, length] for length in range(start, len(ids))])
        alone = stock(torch.tensor([ids[:-1]], device=stock.device), use_cache=False).logits
        pairs.append((got, alone[0, start - 1 :]))
    return pairs


def assert_as_alone(stock, inputs, results, log, new=NEW):
    assert [result.prompt_ids for result in results.values()] == inputs
    for result, (got, alone) in zip(
        results.values(), both_logits(stock, results, log), strict=True
    ):
        assert_near(got, alone, slack=10)
        assert result.generated_tokens == got.argmax(-1).tolist() and len(got) == new


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granitemoe"])
def test_each_of_16_requests_gets_the_logits_that_it_gets_alone(model_type, log):
    stock, fast = pair(model_type)
    assert_as_alone(stock, prompts(), fast.generate_batch(prompts(), GREEDY, small()), log)
    assert max(map(len, log)) > 4
    assert any({1} < {part.tokens for part in parts} for parts in log)  # prompts beside decoding


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {}),  # every layer has a window
        ("gpt_oss", {}),  # sinks
        ("ministral3", {}),  # queries scaled by their position
        ("gemma4_text", {"num_kv_shared_layers": 2}),  # two head sizes, and layers without keys
    ],
)
def test_other_kinds_of_attention(model_type, options, log):
    stock, fast = pair(model_type, **options)
    inputs = prompts(3)
    assert_as_alone(stock, inputs, fast.generate_batch(inputs, GREEDY, small()), log)


def test_latent_attention_keeps_its_compressed_rows(log):
    sizes = {"kv_lora_rank": 32, "q_lora_rank": None, "qk_rope_head_dim": 8, "v_head_dim": 16}
    sizes |= {"qk_nope_head_dim": 16, "num_key_value_heads": 2, "first_k_dense_replace": 2}
    stock = tiny_model("deepseek_v3", head_dim=None, **sizes)
    optimize_(fast := copy.deepcopy(stock))
    assert_as_alone(stock, prompts(3), fast.generate_batch(prompts(3), GREEDY, small()), log)
    assert log.cache.cache_allocators["full_attention"].rows[0].pool.kv_heads == 1


@pytest.mark.parametrize("optimize", [True, False])
def test_a_gguf_model_needs_no_further_step(optimize, tmp_path, log, monkeypatch):
    path, fused, run = write_model(tmp_path / "a.gguf", small_model()), [], NativeLayer.run
    monkeypatch.setattr(NativeLayer, "run", lambda *given: (fused.append(1), run(*given))[1])
    model = load_gguf(path, optimize=optimize)
    model.generation_config.eos_token_id = None
    results = model.generate_batch(prompts(3), max_new_tokens=NEW)
    assert [len(result.generated_tokens) for result in results.values()] == [NEW] * 3
    assert len(fused) == optimize * 2 * (len(log) + 1)  # and one pass to learn the shapes
    assert log.cache.cache_allocators["full_attention"].rows[0].keys.format == "bf16"
    assert log.cache.nbytes < 100_000  # what these requests need
    assert model.generation_config.eos_token_id is None


def test_an_adapter_is_applied(llama, log):
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(llama[1]), config).eval()
    with batching(model, "f32", "f32"):
        assert_as_alone(model, prompts(3), model.generate_batch(prompts(3), GREEDY), log)


@pytest.mark.parametrize("model_type", ["qwen2", "gemma2"])
def test_quantized_keys_bear_a_large_bias_and_a_softcap(model_type, log):
    stock, fast = pair(model_type, head_dim=64, attention_bias=True)
    for layer in (*stock.model.layers, *fast.model.layers):
        layer.self_attn.k_proj.bias.data[31::32] = 150 if model_type == "qwen2" else 10
    errors = []
    for rotate in (None, False):
        with batching(fast, "q8_0", "q8_0", rotate=rotate):
            pairs = both_logits(stock, fast.generate_batch(prompts(3), GREEDY, small()), log)
        errors.append(relative_error(*map(torch.cat, zip(*pairs, strict=True))))
    assert 1e-4 < errors[0] < min(0.02, errors[1])


@pytest.mark.parametrize(
    ("formats", "rotate"),
    [(("f16", "f32"), None), (("q8_0", "q5_1"), None), (("q4_0", "q8_0"), "values")],
)
def test_a_fused_layer_writes_and_attends_in_one_call(formats, rotate):
    stock, fast = pair("gemma2", head_dim=64)
    stock.set_attn_implementation("torchqkern")
    logits, calls = [], []
    for model in (stock, fast):
        with batching(model, *formats, rotate=rotate):
            steps = model.init_continuous_batching().batch_processor.model_runner.steps
        for name in "ab":
            assert steps.cache.can_store_request_tokens(RequestState(name, []), 40)
        steps(torch.arange(39), [Part("a", 0, 36, False), Part("b", 0, 3, False)])
        with torch.profiler.profile() as profile:
            logits.append(steps(torch.arange(3), [Part("a", 36, 1, True), Part("b", 3, 2, True)]))
        calls.append([event.name for event in profile.events() if "_attend" in event.name])
    assert relative_error(*logits) < 1e-3
    assert calls == [[], ["_torchqkern::write_and_attend"] * 2]


def test_a_cap_holds_more_tokens_in_q8_0():
    model = tiny_model(max_position_embeddings=1 << 20).bfloat16()
    optimize_(model)
    caches = []
    for format in ("bf16", "q8_0"):
        with batching(model, format, format, max_bytes=1 << 20):
            caches.append(model.init_continuous_batching().batch_processor.cache)
    assert all(0.98 * 2**20 < cache.nbytes <= 2**20 for cache in caches)
    assert caches[1].longest > 1.85 * caches[0].longest > 1.85 * 4000


def test_a_shared_prefix_is_computed_and_held_once(llama, log):
    stock, fast = llama
    inputs = [[*range(10, 90), last] for last in range(2, 10)]
    results = fast.generate_batch(inputs, GREEDY, small(num_blocks=50))
    assert_as_alone(stock, inputs, results, log)
    assert sum(part.tokens for parts in log for part in parts) < 2 * 80
    assert max(map(len, log)) == 8  # whose lengths add up to thrice the cache


def test_samples_of_one_prompt_fork_its_blocks(log):
    stock, fast = pair("gemma2")
    config = GenerationConfig(max_new_tokens=NEW, do_sample=True, num_return_sequences=3, top_k=9)
    results = fast.generate_batch(prompts(2), config, small(seed=1))
    assert len({tuple(result.generated_tokens) for result in results.values()}) == 6
    for result, (got, alone) in zip(
        results.values(), both_logits(stock, results, log), strict=True
    ):
        assert_near(got, alone, slack=10)
        assert (got.topk(9).indices == torch.tensor(result.generated_tokens)[:, None]).any(1).all()


def test_sampling_from_the_top_k_alone_keeps_each_tokens_chance(llama, log, monkeypatch):
    options = {"do_sample": True, "temperature": 3.0, "top_k": 9, "top_p": 0.7, "min_p": 0.1}
    warpers = [TemperatureLogitsWarper(3.0), TopKLogitsWarper(9)]
    warpers = LogitsProcessorList([*warpers, TopPLogitsWarper(0.7), MinPLogitsWarper(0.1)])
    widths, draw = set(), torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda p, **n: widths.add(p.shape[1]) or draw(p, **n))
    config = GenerationConfig(max_new_tokens=NEW, eos_token_id=-1, **options)
    results = llama[1].generate_batch(prompts(3), config, small(return_logprobs=True))
    for result, (got, _) in zip(results.values(), both_logits(llama[0], results, log), strict=True):
        expected = warpers(None, got).log_softmax(1)[range(NEW), result.generated_tokens]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected)
    assert max(widths) < 50
    assert candidates(torch.zeros(1, 99), warpers) is None  # all tie
    assert candidates(got, [*warpers, SuppressTokensLogitsProcessor([2])]) is None


@pytest.mark.parametrize(("model_type", "cap"), [("llama", 42_000), ("gemma3_text", 260_000)])
def test_under_a_small_cap_requests_wait_or_fail_alone(model_type, cap, log):
    stock, fast = pair(model_type)
    inputs = [*prompts(8, 30), list(range(2, 250)) * 2]
    with batching(fast, max_bytes=cap):
        results = fast.generate_batch(inputs, GREEDY, small(), max_new_tokens=20)
    assert "the KV cache holds at most" in results.pop("req_8").error
    assert_as_alone(stock, inputs[:-1], results, log, 20)
    assert log.cache.nbytes <= cap
    starts = [part.request_id for parts in log for part in parts if part.past == 0]
    assert len(starts) > len(set(starts))  # one was evicted, and began again


def test_cancelling_the_last_running_request_lets_the_evicted_ones_go_on(llama, monkeypatch):
    model, call, cancelled = llama[1], Steps.__call__, threading.Event()

    def cancelling(steps, ids, parts):
        if manager.batch_processor.scheduler.block_new_requests and not cancelled.is_set():
            manager.cancel_request(parts[0].request_id)
            cancelled.set()
        return call(steps, ids, parts)

    monkeypatch.setattr(Steps, "__call__", cancelling)
    manager = model.init_continuous_batching(GREEDY, small(num_blocks=10))
    manager.add_requests([[2, 3], [4, 5]], max_new_tokens=36)
    manager.start()
    result = manager.get_result(timeout=30)
    manager.stop(hard_stop=True)
    assert cancelled.is_set() and len(result.generated_tokens) == 36


def test_a_bad_request_fails_alone(llama):
    inputs = [[2, 3], [], [2, 9999], [-1], [2.5], [2] * 512, [2] * 510]
    good, *bad, last = llama[1].generate_batch(inputs, GREEDY).values()
    assert good.error is None and len(good.generated_tokens) == NEW
    assert [result.error for result in bad] == [
        "the prompt is empty",
        "token ids must be from 0 to 263, got 9999",
        "token ids must be from 0 to 263, got -1",
        "a prompt must be a list of token ids",
        "the prompt has 512 tokens, and the context allows 512 with the answer",
    ]
    assert "at most 512 tokens" in last.error and len(last.generated_tokens) == 3


def test_a_request_ends_where_long_rope_would_change_for_all():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = pair("phi3", original_max_position_embeddings=16, rope_parameters=rope)[1]
    results = model.generate_batch([[2] * 10, [2] * 16], GenerationConfig(eos_token_id=-1))
    assert len(results["req_0"].generated_tokens) == 6 and "allows 16" in results["req_1"].error


def test_a_kept_manager_is_replaced_when_it_does_not_suit(llama, log):
    model, caches = copy.deepcopy(llama[1]), []
    for length, format in [(9, None), (5, None), (99, None), (5, "q8_0")]:
        with batching(model, format):
            results = model.generate_batch([[2] * length], GREEDY, persistent_manager=True)
        assert results.popitem()[1].error is None
        caches.append(log.cache)
    assert caches[0] is caches[1] and len(set(caches)) == 3


def test_what_cannot_be_batched_says_why(llama):
    stock, fast = llama
    recurrent = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    for model, why in [(recurrent, "a recurrent state"), (small_model("llama4_text"), "chunked")]:
        optimize_(model)
        with pytest.raises(NotImplementedError, match=f"cannot be batched, since .*{why}"):
            model.generate_batch([[2]])
    with pytest.raises(NotImplementedError, match="optimize_"), batching(stock):
        pass
    with pytest.raises(ValueError, match="key_format"), batching(fast, "q3"):
        pass
    with pytest.raises(ValueError, match="smallest KV cache"), batching(fast, max_bytes=99):
        fast.generate_batch([[2]])
    with pytest.raises(MemoryError, match="too large"), batching(fast, max_bytes=1 << 50):
        fast.init_continuous_batching()
    with pytest.raises(ValueError, match="use_async_batching cannot be set"):
        fast.generate_batch([[2]], GREEDY, small(use_async_batching=True))


def test_another_attention_gets_transformers_own_batching(llama):
    model = copy.deepcopy(llama[1])
    ours = model.generate_batch(prompts(3), GREEDY)
    model.set_attn_implementation("sdpa")
    theirs = model.generate_batch(prompts(3), GREEDY, small(num_blocks=64))
    assert [r.generated_tokens for r in ours.values()] == [
        r.generated_tokens for r in theirs.values()
    ]


@pytest.mark.parametrize("model_type", ["gemma2", "granitemoe", "ministral3"])
def test_decode_steps_replay_graphs_of_a_few_sizes(model_type, recordings, log):
    stock, fast = pair(model_type)
    inputs = prompts(7, 20)
    manager = fast.init_continuous_batching(GREEDY, small(max_batch_tokens=128, num_blocks=99))
    names = [manager.add_request(ids, max_new_tokens=3 + 2 * i) for i, ids in enumerate(inputs)]
    manager.start()
    results = {result.request_id: result for result in (manager.get_result() for _ in names)}
    manager.stop()
    for got, alone in both_logits(stock, results, log):
        assert_near(got, alone, slack=10)
    assert {len(parts) for parts in log} == {1, 2, 3, 4, 5, 6, 7}
    assert (len(recordings), recordings.replays) == (4, len(log) - 5)


def test_a_graph_reads_quantized_rows(recordings, log):
    stock, fast = pair("gemma2", head_dim=48)
    with batching(fast, "q8_0", "q8_0"):
        results = fast.generate_batch(prompts(3), GREEDY)
    assert all(relative_error(*two) < 0.03 for two in both_logits(stock, results, log))
    assert (len(recordings), recordings.replays) == (1, NEW - 2)


def test_graphs_are_recorded_again_for_a_changed_model_or_a_longer_request(
    recordings, log, monkeypatch
):
    monkeypatch.setattr("torchqkern.hf._batching.steps._LEAST_REACH", 4)
    stock, fast = pair()
    options = {"persistent_manager": True, "continuous_batching_config": small()}
    assert_as_alone(stock, [[2] * 6], fast.generate_batch([[2] * 6], GREEDY, **options), log)
    assert len(recordings) == 2
    for model in (stock, fast):
        model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)
    assert_as_alone(stock, [[3] * 6], fast.generate_batch([[3] * 6], GREEDY, **options), log)
    assert len(recordings) == 3


def test_a_model_that_can_have_no_graph_says_so_once(recordings, log):
    stock, fast = pair()
    fast.generate_batch([[2]], GREEDY, small(use_cuda_graph=False))
    fast.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="without a CUDA graph.*norm has a hook") as caught:
        assert_as_alone(stock, [[2]], fast.generate_batch([[2]], GREEDY), log)
    assert len(caught) == 1 and not recordings


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "granitemoe"])
def test_on_a_gpu(model_type, recordings, log):
    stock, fast = (model.cuda() for model in pair(model_type))
    assert_as_alone(stock, prompts(), fast.generate_batch(prompts(), GREEDY, small()), log)
    assert recordings.replays
