"""optimize_, against the layers that transformers would have run."""

import copy
import pickle
import weakref

import pytest
import torch
from gguf_files import MODELS, small_model
from peft import LoraConfig, get_peft_model
from support import assert_same, every_dtype, threads
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import torchqkern as tq
from torchqkern.cli._check import relative_error
from torchqkern.hf import QuantCache, optimize_
from torchqkern.hf._mask import Pattern
from torchqkern.hf.decoder import forward
from torchqkern.hf.decoder.composed import ComposedLayer
from torchqkern.hf.decoder.native import NativeLayer
from torchqkern.hf.decoder.queue import Queue

IDS = torch.arange(3, 43).view(2, 20)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True, params=[NativeLayer, ComposedLayer], ids=["native", "composed"])
def kind(request, monkeypatch):
    """The CPU's layer, and that of the other devices with the ops' composite forms."""
    monkeypatch.setattr(forward, "kind_for", lambda device: request.param)
    return request.param


native_only = pytest.mark.parametrize("kind", [NativeLayer], ids=["native"], indirect=True)


@pytest.fixture
def fused_calls(kind, monkeypatch):
    """Gains an item each time a layer takes the fused pass."""
    calls, run = [], kind.run
    monkeypatch.setattr(kind, "run", lambda *a: calls.append(1) or run(*a))
    add = Queue.add
    monkeypatch.setattr(Queue, "add", lambda *a: calls.append(1) or add(*a))
    return calls


def pair(model_type="llama", format="fp6", **options):
    """A stock model and its optimized copy. With FPx's float activations they agree closely."""
    stock = small_model(model_type, **options)
    if format:
        tq.quantize_(stock, format, head=format)
    fast = copy.deepcopy(stock)
    optimize_(fast)
    return stock, fast


def assert_agree(fast, stock, bound=1e-4):
    assert relative_error(fast(IDS).logits, stock(IDS).logits) < bound


@pytest.mark.parametrize("format", ["fp6", None])
@pytest.mark.parametrize("model_type", MODELS)
def test_each_architecture_gives_its_logits(model_type, format, fused_calls):
    stock, fast = pair(model_type, format)
    assert_agree(fast, stock)
    assert len(fused_calls) == stock.config.num_hidden_layers
    assert list(fast.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"hidden_act": "relu"}),
        ("llama", {"hidden_size": 36, "num_attention_heads": 6, "intermediate_size": 50}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("qwen3_moe", {"num_experts": 11, "norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("gemma3_text", {"attn_logit_softcapping": 1.0}),  # which its attention does not apply
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
)
def test_options_and_ragged_sizes_on_every_instruction_set(model_type, options, isa, fused_calls):
    stock, fast = pair(model_type, **options)
    assert_agree(fast, stock)
    assert fused_calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "granitemoe"])
def test_16_bits_lose_no_more_than_the_stock_layers(model_type, dtype):
    stock, fast = pair(model_type, "q8_0")
    exact = stock(IDS).logits
    theirs, ours = (relative_error(m.to(dtype)(IDS).logits, exact) for m in (stock, fast))
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mixtral"])
@pytest.mark.parametrize("quant_cache", [False, True])
@pytest.mark.parametrize("beams", [1, 2])
def test_generation_with_left_padding(model_type, quant_cache, beams, fused_calls):
    stock, fast = pair(model_type)
    mask = torch.ones_like(IDS)
    mask[0, :7] = 0
    options = {"attention_mask": mask, "min_new_tokens": 8, "max_new_tokens": 8}
    options |= {"num_beams": beams, "pad_token_id": 1}
    cache = {"cache": QuantCache(fast.config, "f32", "f32")} if quant_cache else {}
    assert_same(fast.generate(IDS, **options, **cache), stock.generate(IDS, **options))
    assert len(fused_calls) == 8 * 2


@pytest.mark.parametrize("head_dim", [16, 32])  # the first is padded
@pytest.mark.parametrize("formats", [("q8_0", "f16"), ("q4_0", "q5_1"), ("bf16", "q4_1")])
def test_a_quantized_cache_slides_and_crops_as_under_the_stock_layers(formats, head_dim):
    stock, fast = pair("gemma2", sliding_window=4, head_dim=head_dim)
    stock.set_attn_implementation("torchqkern")
    logits = []
    for model in (stock, fast):
        cache = QuantCache(model.config, *formats)
        for ids in IDS[:, :14].split([3, 1, 1, 6, 1, 2], dim=1):
            model(ids, cache=cache)
        cache.crop(-1)
        logits.append(model(IDS[:, 14:], cache=cache).logits)
        assert cache.get_seq_length() == 19
    assert relative_error(*logits) < 1e-2  # a last bit can move a code of the cache


@pytest.mark.parametrize("model_type", MODELS)
def test_quantized_layers_are_fused_whole(model_type, kind):
    report = optimize_(pair(model_type, "q4_0")[0])
    note = "the projections after attention are called as modules, since there is a shared expert"
    is_whole = model_type != "qwen2_moe" or kind is ComposedLayer
    assert (report.layers[0].fused, report.layers[0].note) == (True, "" if is_whole else note)


@native_only
def test_the_report_says_what_is_not_fused_and_why():
    stock, _ = pair(num_hidden_layers=5)
    layers = stock.model.layers
    layers[1].input_layernorm = nn.Identity()
    layers[2].forward = layers[2].forward
    for layer in layers[3:]:
        layer.self_attn.q_proj = nn.Linear(64, 64)
    expected = stock(IDS).logits
    assert str(optimize_(stock)).splitlines() == [
        "3 of 5 layers fused",
        "  model.layers.1: not fused, since its input_layernorm is a Identity",
        "  model.layers.2: not fused, since another library has wrapped its forward",
        "  model.layers.3 and 1 more: the projections before attention are called as modules, "
        "since a projection is a torch.nn.modules.linear.Linear",
    ]
    assert relative_error(stock(IDS).logits, expected) < 1e-4


def test_a_model_that_moves_holds_no_old_weight():
    _, fast = pair()
    fast(IDS)
    packed = weakref.ref(fast.model.layers[0].mlp.up_proj.weight._packed)
    fast.to("meta")
    assert packed() is None


def test_changes_after_the_first_call_are_followed():
    stock, fast = pair(format="q4_0")
    edits = [
        lambda m: setattr(m, "activations", "float") if hasattr(m, "activations") else None,
        lambda m: setattr(m, "variance_epsilon", 0.5) if hasattr(m, "variance_epsilon") else None,
        lambda m: m.weight.copy_(-m.weight.dequantize()) if isinstance(m, nn.Linear) else None,
    ]
    for edit in edits:
        before = fast(IDS).logits
        for model in (stock, fast):
            model.apply(edit)
        assert_agree(fast, stock)
        assert relative_error(fast(IDS).logits, before) > 1e-3


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_quantizing_after_the_first_call_makes_the_halves_one_call_each(model_type):
    _, fast = pair(model_type, None)
    fast(IDS)
    tq.quantize_(fast, "q4_0")
    fast(IDS)
    fused = fast.model.layers[0].forward.fused
    assert fused.obstacle is None and not fused.notes


@every_dtype
@pytest.mark.parametrize("softcap", [0.0, 5.0])
@native_only
def test_the_fused_step_of_a_cache_is_the_caches_own(dtype, softcap, isa):
    _, fast = pair(head_dim=64)
    fast(IDS)
    fused = fast.model.layers[0].forward.fused
    fused.logits = 0.1, softcap
    query, key, value = (torch.randn(2, heads, 12, 64).to(dtype) for heads in (4, 2, 2))
    key[..., 5] += 30
    key[..., 9] *= 30
    ours, plain = QuantCache(fast.config, "q5_0", "q4_0"), tq.KVCache(2, 2, 64, "q5_0", "q4_0")
    for part in zip(*(x.split([8, 1, 3], 2) for x in (query, key, value)), strict=True):
        y = fused.attend([x.contiguous() for x in part], Pattern(None, "lower_right"), ours, {})
        plain.append(*part[1:])
        torch.testing.assert_close(y, plain.attend(part[0], scale=0.1, softcap=softcap))
    assert_same(ours.layers[0].keys.dequantize(), plain.keys.dequantize())


@native_only
def test_a_cache_of_another_batch_size_is_refused_and_kept():
    stock, fast = pair()
    cache = QuantCache(fast.config, "f32", "f32")
    fast(IDS[:, :9], cache=cache)
    with pytest.raises(RuntimeError, match="the cache holds a batch of 2, and got one of 1"):
        fast(IDS[:1, 9:], cache=cache)
    assert relative_error(fast(IDS[:, 9:], cache=cache).logits, stock(IDS).logits[:, 9:]) < 1e-4


@pytest.mark.parametrize("shape", [(2, 0), (0, 3)])
def test_empty_input(shape):
    _, fast = pair("mixtral")
    logits = fast(torch.zeros(shape, dtype=torch.int64), cache=QuantCache(fast.config)).logits
    assert logits.shape == (*shape, fast.config.vocab_size)


@native_only
def test_the_private_ops_refuse_parts_that_do_not_fit():
    _, fast = pair("mixtral", "q4_0")
    fast(IDS)
    tensors, parts = fast.model.layers[0].forward.fused.after
    x, attended = torch.randn(1, 2, 64), torch.randn(1, 4, 2, 16)
    after = torch.ops._torchqkern.after_attention
    assert after(x, attended, tensors, parts).shape == x.shape
    wrong = [(tensors[:i] + tensors[i + 1 :], parts) for i in range(len(tensors))]
    wrong.append((tensors, parts[:-1]))
    words = parts.view(torch.int64)
    sizes = ((words > 2) & (words < 1000)).nonzero()[:, 0]
    wrong += [(tensors, words.index_fill(0, i, 128 * 3).view(torch.uint8)) for i in sizes]
    for arguments in wrong:
        with pytest.raises(RuntimeError, match="must"):
            after(x, attended, *arguments)


@native_only
def test_any_thread_count_gives_the_same_bits():
    _, fast = pair("qwen3_moe", "q4_0", hidden_size=256)
    ids = torch.randint(200, (1, 300))
    with threads(1):
        expected = fast.model(ids).last_hidden_state
    with threads(5):
        assert_same(fast.model(ids).last_hidden_state, expected)


def test_a_nan_stays_in_its_sequence():
    _, fast = pair("mixtral")
    embeddings = torch.randn(2, 5, 64)
    embeddings[0, 0, 0] = torch.nan
    logits = fast(inputs_embeds=embeddings).logits
    assert logits[0].isnan().all() and logits[1].isfinite().all()


@pytest.fixture(params=[False, True], ids=["set", "swapped"])
def conversion(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_weights_loaded_later_are_used(model_type, conversion, fused_calls):
    _, fast = pair(model_type)
    for assign in (False, True):
        fast(IDS)
        other, _ = pair(model_type)
        for weight in (p for p in other.parameters() if isinstance(p, tq.QuantTensor)):
            weight.copy_(weight.dequantize().roll(1 + assign, -1))
        for weight in (p for p in other.parameters() if p.dim() == 1):
            weight.normal_()
        fast.load_state_dict(other.state_dict(), assign=assign)
        assert_agree(fast, other)
    assert len(fused_calls) == 8


@pytest.mark.parametrize(
    "change",
    [
        lambda m, new: torch.utils.swap_tensors(m.weight, new),
        lambda m, new: setattr(m.weight, "data", new),
        lambda m, new: vars(m).update(_parameters=m._parameters | {"weight": new}),
        lambda m, new: setattr(
            m, "__dict__", vars(m) | {"_parameters": {"weight": new, "bias": None}}
        ),
    ],
)
def test_a_weight_replaced_in_any_way_is_used(change):
    stock, fast = pair()
    before = fast(IDS).logits
    for model in (stock, fast):
        module = model.model.layers[0].mlp.up_proj
        change(module, nn.Parameter(tq.quantize(-module.weight.dequantize(), "fp6"), False))
    assert_agree(fast, stock)
    assert relative_error(fast(IDS).logits, before) > 0.05


@pytest.mark.parametrize("part", ["input_layernorm", "self_attn", "mlp.act_fn", "mlp.up_proj"])
def test_hooks_still_run(part):
    stock, fast = pair()
    before = fast(IDS).logits
    for model in (stock, fast):
        model.model.layers[1].get_submodule(part).register_forward_hook(
            lambda _, __, y: (2 * y[0], y[1]) if isinstance(y, tuple) else 2 * y
        )
    assert_agree(fast, stock)
    assert relative_error(fast(IDS).logits, before) > 0.05


def test_a_hook_that_takes_the_place_of_another_runs():
    stock, fast = pair()
    with fast.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None):
        fast(IDS)
    for model in (stock, fast):
        model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, y: 2 * y)
    assert_agree(fast, stock)


@pytest.mark.parametrize("part", ["mlp", "mlp.up_proj"])
def test_a_module_whose_class_changes_is_called(part):
    stock, fast = pair()
    fast(IDS)

    class Doubled(type(stock.model.layers[0].get_submodule(part))):
        def forward(self, x):
            return 2 * super().forward(x)

    for model in (stock, fast):
        model.model.layers[0].get_submodule(part).__class__ = Doubled
    assert_agree(fast, stock)


@pytest.mark.parametrize(
    ("model_type", "option", "part"),
    [
        ("phi3", "resid_pdrop", "resid_mlp_dropout"),
        ("llama", "attention_dropout", "self_attn"),
        ("mixtral", "router_jitter_noise", "mlp"),
    ],
)
def test_a_part_in_training_mode_keeps_its_noise(model_type, option, part):
    _, fast = pair(model_type, **{option: 0.5})
    before = fast(IDS).logits
    fast.model.layers[0].get_submodule(part).train()
    assert relative_error(fast(IDS).logits, before) > 0.05


def test_a_replaced_module_is_used():
    stock, fast = pair()
    fast(IDS)
    for model in (stock, fast):
        model.model.layers[0].input_layernorm = nn.Identity()
    assert_agree(fast, stock)


def test_recordings_are_made_and_leave_the_model_fast(fused_calls):
    stock, fast = pair("mixtral")
    asked = {"output_hidden_states": True, "output_router_logits": True}
    ours, theirs = fast(IDS, **asked), stock(IDS, **asked)
    for name in ("hidden_states", "router_logits"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)
    assert not fused_calls
    assert_agree(fast, stock)
    assert len(fused_calls) == 2


def test_lora_trains_and_then_runs_fused(fused_calls):
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(pair()[1], config)
    with torch.enable_grad():
        expected = model.train()(IDS).logits
        expected.sum().backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad) and not fused_calls
    assert relative_error(model.eval()(IDS).logits, expected) < 1e-4 and fused_calls


def test_gradients_outside_training_come_with_a_warning():
    stock, fast = pair()
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"only under torch\.no_grad"):
        logits = fast(IDS).logits
    assert logits.requires_grad and relative_error(logits, stock(IDS).logits) < 1e-4


def test_copies_have_layers_of_their_own(fused_calls):
    stock, fast = pair()
    copies = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    fast.model.layers[0].input_layernorm.weight.zero_()
    for model in copies:
        assert_agree(model, stock)
    assert len(fused_calls) == 4


def test_it_compiles_whole():
    stock, fast = pair()
    assert_agree(torch.compile(fast, fullgraph=True, backend="aot_eager"), stock)


def test_other_models_are_refused_unchanged():
    config = AutoConfig.for_model("gpt2", n_layer=1, n_embd=32, n_head=2, vocab_size=50257)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with pytest.raises(ValueError, match="of type gpt2"):
        optimize_(model)
    assert model.config._attn_implementation == "eager"
    with pytest.raises(TypeError, match="must be a transformers model"):
        optimize_(nn.Linear(1, 1))
