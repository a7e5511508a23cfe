"""attn_implementation="torchqkern" and QuantCache, on small random models."""

import copy

import pytest
import torch
from support import assert_same, stored
from tiny_models import tiny_model

import torchqkern as tq
from torchqkern.cli._check import relative_error

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("torchqkern.hf")

WINDOW = 6
SIZES = {
    **{"vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "tie_word_embeddings": False},
    "initializer_range": 0.1,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": WINDOW, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": WINDOW, **EXPERTS},
    "mixtral": {"sliding_window": WINDOW, **EXPERTS},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": {"attention_multiplier": 0.3, **EXPERTS},
}
every_model = pytest.mark.parametrize("name", MODELS)
sliding_models = pytest.mark.parametrize("name", ["gemma2", "mixtral"])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def bare_model(config, implementation):
    torch.manual_seed(0)
    config = copy.deepcopy(config)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()


def model_of(name, implementation="torchqkern", **changes):
    """With the same weights for either implementation."""
    torch.manual_seed(0)
    options = SIZES | MODELS.get(name, {}) | changes
    model = tiny_model(name, attn_implementation=implementation, **options)
    for key, parameter in model.named_parameters():
        if key.endswith("sinks"):
            parameter.data.normal_(1, 2)
    return model


def pair(name, **changes):
    return model_of(name, **changes), model_of(name, "eager", **changes)


def prompts(padding=(0, 7), length=11):
    ids = torch.randint(2, 97, (len(padding), length))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_same_logits(model, eager, inputs, **options):
    real = inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
    logits, expected = model(**inputs, **options)[0], eager(**inputs)[0]
    assert relative_error(logits[real], expected[real]) < 1e-4


def generate(model, inputs, cache=None, tokens=12, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    if cache is not None:
        options["cache"] = cache
    return model.generate(**inputs, max_new_tokens=tokens, **options)


def assert_same_generation(result, expected, bound=1e-4):
    assert_same(result.sequences, expected.sequences)
    assert relative_error(torch.stack(result.logits), torch.stack(expected.logits)) < bound


def exact_cache(model):
    return hf.QuantCache(model.config, "f32", "f32")


@every_model
@pytest.mark.parametrize("make_cache", [lambda model: None, exact_cache], ids=["default", "ours"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_with_left_padding_matches_eager(name, make_cache, beams):
    model, eager = pair(name)
    inputs = prompts()
    result = generate(model, inputs, make_cache(model), num_beams=beams)
    assert_same_generation(result, generate(eager, inputs, num_beams=beams))


def test_gemma2_with_large_logits_matches_eager(isa):
    (model, eager), uncapped = pair("gemma2"), model_of("gemma2", attn_logit_softcapping=None)
    for each in (model, eager, uncapped):
        for layer in each.model.layers:
            layer.self_attn.q_proj.weight *= 8
            layer.self_attn.k_proj.weight *= 8
    inputs = prompts((0,), 40)
    assert relative_error(uncapped(**inputs).logits, eager(**inputs).logits) > 0.1
    assert_same_logits(model, eager, inputs)
    assert_same_generation(generate(model, inputs, exact_cache(model)), generate(eager, inputs))


class RoundingCache(transformers.DynamicCache):
    """Holds in floats what a quantized cache would."""

    def update(self, key, value, *args, **kwargs):
        key, value = stored(key, "q8_0").dequantize(), stored(value, "q4_1").dequantize()
        return super().update(key, value, *args, **kwargs)


@every_model
def test_a_quantized_cache_matches_eager_on_rounded_values(name):
    model, eager = pair(name)
    inputs, cache = prompts(), hf.QuantCache(model.config, "q8_0", "q4_1", rotate=False)
    expected = generate(eager, inputs, RoundingCache(config=eager.config), 8, num_beams=2)
    # A value that falls on the other side of a rounding boundary moves by a whole step.
    assert_same_generation(generate(model, inputs, cache, 8, num_beams=2), expected, 1e-2)
    assert all(isinstance(layer.keys, tq.QuantTensor) for layer in cache.layers)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("formats", "bound"), [(("f32", "bf16"), 0.03), (("q5_1", "q8_0"), 0.1)])
def test_16_bit_models_with_an_odd_head_size(dtype, formats, bound):
    model, eager = pair("llama", head_dim=80)
    ids, cache = prompts((0,))["input_ids"], hf.QuantCache(model.config, *formats)
    with torch.inference_mode():
        parts = [model.to(dtype)(part, cache=cache).logits for part in ids.split(5, 1)]
    assert relative_error(torch.cat(parts, 1), eager(ids).logits) < bound


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("method", ["assistant", "prompt lookup"])
def test_assisted_decoding_gives_the_greedy_tokens(name, method):
    model, eager = pair(name)
    inputs = prompts((0,))
    inputs["input_ids"] = inputs["input_ids"][:, :4].repeat(1, 3)[:, :11]
    options = {"prompt_lookup_num_tokens": 4}
    if method == "assistant":
        options = {"assistant_model": model_of(name)}
        options["assistant_model"].lm_head.weight += 0.04 * torch.randn(97, 64)
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0.0
        options["assistant_model"].generation_config.num_assistant_tokens = WINDOW + 2
    cache, removed = exact_cache(model), []
    cache.crop = lambda count, crop=cache.crop: (removed.append(count), crop(count))
    assert_same_generation(
        generate(model, inputs, cache, 20, **options), generate(eager, inputs, None, 20)
    )
    assert min(removed) < 0


def test_a_recording_cache_crops_back_over_several_steps():
    model, eager = pair("gemma2")
    ids, cache = prompts((0,), 30)["input_ids"], exact_cache(model)
    model(ids[:, :10], cache=cache)
    cache.activate_past_recording()
    for token in ids.flip(1)[:, :15].split(1, 1):
        model(token, cache=cache)
    cache.crop(-15)
    logits = model(ids[:, 10:], cache=cache).logits
    assert relative_error(logits, eager(ids).logits[:, 10:]) < 1e-4


def test_sliding_layers_hold_only_their_window():
    model = model_of("gemma2")
    cache = hf.QuantCache(model.config, cache_4bit=True)
    generate(model, prompts((0,), 50), cache, 11)
    sliding, full = cache.layers
    assert (cache.is_sliding, cache.get_seq_length()) == ([True, False], 60)
    assert (sliding.keys.shape[2], full.keys.shape[2]) == (WINDOW, 60)
    assert (60 + WINDOW) * 2 * 2 * 18 <= cache.nbytes <= 1.5 * (60 + WINDOW) * 2 * 2 * 18


@sliding_models
def test_a_prompt_cache_is_copied_regrouped_and_reset(name):
    model, eager = pair(name)
    inputs, cache = prompts((0, 3), 14), exact_cache(model)
    model(**{key: x[:, :9] for key, x in inputs.items()}, cache=cache)
    other = copy.deepcopy(cache)
    cache.reset()
    other.batch_repeat_interleave(2)
    other.batch_select_indices(torch.tensor([3, 0, 2]))
    ids, mask = (x[[1, 0, 1]] for x in inputs.values())
    logits = model(ids[:, 9:], mask, cache=other).logits
    assert relative_error(logits, eager(ids, mask).logits[:, 9:]) < 1e-4
    assert_same_logits(model, eager, inputs, cache=cache)


@sliding_models
def test_a_static_cache(name):
    model, eager = pair(name)
    inputs = prompts()
    result = generate(model, inputs, cache_implementation="static")
    assert_same_generation(result, generate(eager, inputs))


@sliding_models
def test_packed_sequences_and_a_custom_mask(name):
    model, eager = pair(name)
    ids, positions = prompts((0,), 12)["input_ids"], torch.tensor([[*range(9), *range(3)]])
    assert_same_logits(
        model, eager, {"input_ids": ids, "position_ids": positions, "use_cache": False}
    )
    mask = torch.randn(1, 1, 12, 12)
    assert relative_error(model(ids, mask).logits, eager(ids, mask).logits) < 1e-4


def test_causal_masks_windows_and_padding_are_never_built(monkeypatch):
    seen, attend = [], hf._attention.attend
    monkeypatch.setattr(hf._attention, "attend", lambda *a: seen.append(a) or attend(*a))
    model = model_of("gemma2")
    model(**prompts())
    model(**prompts((0, 0)))
    masks = [(None if a[3] is None else tuple(a[3].shape), a[5], a[9]) for a in seen]
    paddings = (2, 1, 1, 11), None
    assert masks == [(p, "lower_right", window) for p in paddings for window in (WINDOW, None)]


def test_training_gives_eagers_gradients():
    inputs, gradients = prompts((0, 0)), []
    for model in pair("gpt_oss"):
        with torch.enable_grad():
            model.train()(**inputs, labels=inputs["input_ids"]).loss.backward()
        gradients.append([p.grad for key, p in model.named_parameters() if "proj.w" in key])
        gradients[-1].append(model.model.layers[0].self_attn.sinks.grad)
    assert max(map(relative_error, *gradients)) < 1e-4


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("bert", {}),  # bidirectional
        ("bloom", {"n_layer": 2, "n_head": 4}),  # adds the mask to logits of its own
        ("doge", {}),  # computes with the mask, and then calls the attention function
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 64, **EXPERTS}),
        ("t5", {"d_kv": 16, "d_ff": 64, "num_layers": 2}),  # cross-attention, position bias
    ],
)
def test_other_kinds_of_attention_match_eager(name, sizes):
    config = transformers.AutoConfig.for_model(name, **SIZES | sizes)
    models = [bare_model(config, each) for each in ("torchqkern", "eager")]
    inputs = prompts()
    if name == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(0)
    assert_same_logits(*models, inputs)


@pytest.mark.parametrize("make_cache", [lambda model: None, hf.QuantCache], ids=["default", "ours"])
def test_a_model_compiles_whole(make_cache):
    torch.compiler.reset()
    model, inputs = model_of("gemma2"), prompts()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    logits = [f(**inputs, cache=make_cache(model.config)).logits for f in (compiled, model)]
    assert relative_error(*logits) < 1e-5


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("padding", [(0, 0), (0, 7)])
def test_another_implementation_is_right_or_says_what_to_do(implementation, kv_heads, padding):
    other = model_of("llama", implementation, num_key_value_heads=kv_heads)
    model, inputs = model_of("llama", num_key_value_heads=kv_heads), prompts(padding)
    assert_same_logits(other, model, inputs, cache=exact_cache(model))

    def run(model):
        return generate(model, inputs, hf.QuantCache(model.config, cache_4bit=True), 3)

    if implementation == "sdpa" and (kv_heads == 4 or not any(padding)):
        assert_same_generation(run(other), run(model), 1e-2)
    else:
        with pytest.raises(NotImplementedError, match='attn_implementation="torchqkern"'):
            run(other)


def test_what_the_kernel_cannot_give_is_said():
    model = model_of("llama")
    with pytest.warns(UserWarning, match="gives no attention weights"):
        model(**prompts(), output_attentions=True)
    with pytest.raises(NotImplementedError, match="LlamaAttention needs block-sparse attention"):
        model(**prompts(), block_indices=torch.zeros(1))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("q8_0", "q8_0")),
        ({"cache_8bit": True}, ("q8_0", "q8_0")),
        ({"cache_4bit": True}, ("q4_0", "q4_0")),
        ({"key_format": 0, "value_format": 20}, ("f32", "iq4_nl")),
        ({"value_format": "Q5_1"}, ("q8_0", "q5_1")),
    ],
)
def test_formats_and_their_shorthands(options, expected):
    cache = hf.QuantCache(transformers.LlamaConfig(num_hidden_layers=1), **options)
    rows = torch.randn(1, 1, 1, 32)
    cache.update(rows, rows, 0)
    held = cache.layers[0].rows
    assert (held.keys.format, held.values.format) == expected
    assert (cache.key_format, cache.value_format) == expected


@pytest.mark.parametrize("rotate", [None, False, "keys", "values"])
def test_rotate_says_which_are_not_plain_blocks(rotate):
    cache = hf.QuantCache(transformers.LlamaConfig(num_hidden_layers=1), rotate=rotate)
    rows = torch.randn(1, 1, 3, 64)
    for x, name in zip(cache.update(rows, rows, 0), ("keys", "values"), strict=True):
        is_plain = torch.equal(x.dequantize(), stored(rows, "q8_0").dequantize())
        assert is_plain == (rotate not in (None, name))


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"cache_4bit": True}], ids=["default", "4bit"])
def test_a_large_bias_of_the_keys_costs_the_logits_nothing(options, is_fused):
    ids, errors = prompts((0,), 48)["input_ids"], []
    for bias in (0, 150):
        rope = {"rope_type": "default", "rope_theta": 1e6}
        model, eager = pair("qwen2", head_dim=128, rope_parameters=rope)
        for layer in (*model.model.layers, *eager.model.layers):
            layer.self_attn.k_proj.bias.view(-1, 128)[:, [62, 63, 126, 127]] = bias
        if is_fused:
            hf.optimize_(model)
        cache = hf.QuantCache(model.config, **options)
        parts = [model(part, cache=cache).logits for part in ids.split([20, 1, 1, 26], 1)]
        errors.append(relative_error(torch.cat(parts, 1), eager(ids).logits))
    assert errors[1] < 1.3 * errors[0]


@pytest.mark.parametrize("earlier", [0, 9])
def test_a_cache_that_an_interrupt_left_uneven_is_refused(earlier):
    model, ids = model_of("gemma2"), prompts((0,))["input_ids"]
    cache = exact_cache(model)
    if earlier:
        model(ids[:, :earlier], cache=cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(ids[:, earlier:10], cache=cache)
    with pytest.raises(RuntimeError, match="a call was interrupted"):
        model(ids[:, 10:], cache=cache)
    cache.reset()
    assert_same(model(ids, cache=cache).logits, model(ids, cache=exact_cache(model)).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_format": 4}, r"f16 \(1\), bf16 \(30\), q8_0 \(8\), q4_0 \(2\).*got 4"),
        ({"cache_8bit": True, "cache_4bit": True}, "only one of"),
        ({"cache_4bit": True, "key_format": 0}, "only one of"),
        ({"key_format": "f16", "value_format": "f16", "rotate": True}, "needs a quantized format"),
        ({"config": "gemma2"}, "config must be a model's config"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hf.QuantCache(**{"config": transformers.LlamaConfig()} | options)


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_a_decode_step_reads_no_tensor_on_the_host(architecture, is_static):
    """On the meta device that is an error; on a GPU it would be a sync, and end a graph capture."""
    model = tiny_model(architecture)
    model.set_attn_implementation("torchqkern")
    tq.quantize_(model, "q4_0")
    model.to("meta")
    static = transformers.StaticCache(model.config, max_cache_len=8)
    cache = static if is_static else hf.QuantCache(model.config)
    for _ in range(2):
        tokens = torch.zeros(2, 1, dtype=torch.int64, device="meta")
        assert model(tokens, cache=cache).logits.shape == (2, 1, model.config.vocab_size)
