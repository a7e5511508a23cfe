"""GGUF models with recurrent layers: their files, their state, and graphs of their steps."""

import copy

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_files import load_exactly, write
from hybrid_files import (
    HYBRIDS,
    IDS,
    PADDED,
    assert_close,
    assert_generate_alike,
    hybrid_model,
    logits,
    metadata_of,
    tensors_of,
    write_hybrid,
)
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache

from torchqkern._architectures.transforms import Decay, TiledColumns, TiledRows
from torchqkern._backends.cuda.graphs import NotRecordable
from torchqkern.hf import QuantCache, load_gguf, optimize_
from torchqkern.hf.decoder import forward
from torchqkern.hf.decoder.composed import ComposedLayer
from torchqkern.hf.decoder.native import NativeLayer
from torchqkern.nn import QuantLinear

pytestmark = pytest.mark.filterwarnings("error:.*(GGUF|gguf|CUDA graph)")


@pytest.fixture
def pair(tmp_path):
    """transformers' model, and what its file loads as."""

    def make(model_type="qwen3_5_text"):
        stock = hybrid_model(model_type)
        return stock, load_exactly(write_hybrid(tmp_path / "m.gguf", stock))

    return make


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_a_file_gives_its_models_logits(model_type, pair):
    stock, model = pair(model_type)
    floats = [n for n, m in model.named_modules() if type(m) is torch.nn.Linear]
    assert all(name.endswith("shared_expert_gate") for name in floats)
    recurrent, attending = optimize_(model).layers
    assert attending.fused and recurrent.fused and "is called as a module" not in recurrent.note
    cache = QuantCache(model.config, "f32", "f32")
    assert_close(logits(model, cache), logits(stock))
    assert cache.get_seq_length() == 10 and type(cache.get_seq_length()) is int
    assert all(layer.forward.fused is not None for layer in model.model.layers)  # they have run
    assert type(assert_generate_alike(model, stock, **PADDED).cache) is QuantCache


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text", "lfm2"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_graph_moves_the_state_once_a_token(model_type, beams, pair, recordings):
    stock, model = pair(model_type)
    assert_generate_alike(model, stock, num_beams=beams, **PADDED)
    assert (len(recordings), recordings.replays) == (1, 5)


@pytest.fixture(params=[NativeLayer, ComposedLayer])
def each_kind(request, monkeypatch):
    monkeypatch.setattr(forward, "kind_for", lambda device: request.param)


def mixer_of(model):
    layer = model.model.layers[0]
    return layer.conv if model.config.model_type == "lfm2" else layer.linear_attn


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
@torch.no_grad()
def test_the_ops_and_the_module_go_on_from_each_others_states(model_type, each_kind, pair):
    (stock, model), ran = pair(model_type), []
    mask, cache, parts = PADDED["attention_mask"], DynamicCache(config=model.config), []
    for turn, ids in enumerate(IDS.split([2, 3, 2, 1, 1, 1], 1)):
        hook = mixer_of(model).register_forward_hook(lambda *_: ran.append(True))
        if turn % 2 == 0:
            hook.remove()
        seen = mask[:, : cache.get_seq_length() + ids.shape[1]]
        with torch.profiler.profile() as trace:
            parts.append(model(ids, attention_mask=seen, cache=cache).logits)
        hook.remove()
        names = {event.name for event in trace.events()}
        assert ("aten::conv1d" in names) == bool(turn % 2) != ("torchqkern::causal_conv" in names)
    assert len(ran) == 3 and cache.layers[0].get_seq_length() == 10
    assert_close(torch.cat(parts, 1)[:, 3:], stock(IDS, **PADDED).logits[:, 3:])


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
@torch.no_grad()
def test_tokens_are_taken_back(model_type, each_kind, pair):
    stock, model = pair(model_type)
    cache, parts = QuantCache(model.config, "f32", "f32"), []
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for kept, wrong in zip(IDS.split([1, 4, 1, 4], 1), (2, 3, 0, 1), strict=True):
        ids = torch.cat([kept, IDS[:, :wrong]], 1)
        parts.append(model(ids, cache=cache).logits[:, : kept.shape[1]])
        cache.crop(-wrong)
    assert_close(torch.cat(parts, 1), logits(stock))


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 130}, "its heads have over 128 features"),
        ("qwen3_5_text", {"hidden_act": "relu"}, "its activation is relu"),
        ("lfm2", {"conv_L_cache": 9}, "its conv has over 8 taps"),
        ("lfm2", {"conv_bias": True}, None),
    ],
)
def test_what_no_op_computes_is_named_and_still_right(model_type, options, reason, each_kind):
    model = hybrid_model(model_type, **options)
    expected, note = logits(model), optimize_(model).layers[0].note
    assert (f"as a module, since {reason}" in note) if reason else "as a module" not in note
    assert_close(logits(model, QuantCache(model.config, "f32", "f32")), expected)


def test_a_model_that_changes_between_tokens_keeps_its_state(pair, recordings):
    stock, model = pair()

    def changing(target):
        def change(ids, scores):
            if ids.shape[1] == 13:
                target.model.layers[0].linear_attn.norm.variance_epsilon = 0.5
            return scores

        options = {"max_new_tokens": 7, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(target.generate(IDS, logits_processor=[change], **options).logits)

    assert_close(changing(model), changing(stock))
    assert len(recordings) == 2


def test_a_failed_recording_leaves_the_state_as_it_was(pair, recordings):
    def fail(run):
        raise NotRecordable("no memory", run())

    stock, model = pair()
    recordings.on_the_cpu = fail
    with pytest.warns(UserWarning, match="without a CUDA graph.*no memory"):
        assert_generate_alike(model, stock)


def test_an_assistant_drafts_without_a_graph_and_says_so(pair, recordings):
    stock, model = pair()
    assistant = copy.deepcopy(model)
    assistant.model.norm.weight.data += 0.3 * torch.randn(64)
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)
    with pytest.warns(UserWarning, match="keeps past recurrent states"):
        result = model.generate(IDS[:1], assistant_model=assistant, max_new_tokens=8)
    assert torch.equal(result, stock.generate(IDS[:1], max_new_tokens=8))


def test_a_call_that_ends_before_any_attention_is_noticed(pair):
    model = pair("lfm2")[1]
    cache = QuantCache(model.config)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0):  # noqa: SIM117
        with pytest.raises(ZeroDivisionError):
            logits(model, cache)
    with pytest.raises(RuntimeError, match="was interrupted"):
        logits(model, cache)
    cache.reset()
    assert_close(logits(model, cache), logits(model, QuantCache(model.config)))


def test_routers_are_still_recorded(pair, recordings):
    stock, model = pair("qwen3_5_moe_text")
    with torch.no_grad():
        result, expected = (m(IDS, output_router_logits=True).router_logits for m in (model, stock))
    assert_close(result, expected)


def test_whole_blocks_are_moved_in_place_of_activations(pair):
    assert type(pair("qwen3_5_moe_text")[1].model.layers[0].linear_attn.out_proj) is QuantLinear


def test_reordered_activations_follow_the_weight(pair, tmp_path):
    stock, model = pair()
    expected, layer = logits(stock), model.model.layers[0].linear_attn.out_proj
    assert layer.tiles == (3, 2)
    model.save_pretrained(tmp_path / "saved")
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), expected)
    floats = hybrid_model("qwen3_5_text")
    floats.load_state_dict(model.state_dict())
    assert_close(logits(floats), expected)
    x, own = torch.randn(3, 96), stock.model.layers[0].linear_attn.out_proj
    other = QuantLinear.from_linear(own, "q8_0", activations="float")
    other.load_state_dict(layer.state_dict())
    assert_close(other(x), own(x))
    layer.load_state_dict(own.state_dict())  # which rounds them again
    torch.testing.assert_close(layer(x), own(x), atol=0.1, rtol=0)


def test_an_adapter_sees_the_models_own_order(pair):
    config = LoraConfig(target_modules=["out_proj"], init_lora_weights=False)
    stock, model = (get_peft_model(m, copy.deepcopy(config)).eval() for m in pair())
    model.load_state_dict({k: v for k, v in stock.state_dict().items() if "lora" in k}, False)
    assert_close(logits(model), logits(stock))


def test_joined_tensors_and_a_drafting_block(tmp_path):
    stock = hybrid_model("qwen3_5_text")
    tensors = tensors_of(stock)
    for joined, parts in {
        "0.attn_qkv_gate": ["0.attn_qkv", "0.attn_gate"],
        "0.ssm_beta_alpha": ["0.ssm_beta", "0.ssm_alpha"],
        "1.attn_qkv": ["1.attn_q", "1.attn_k", "1.attn_v"],
    }.items():
        rows = torch.cat([tensors.pop(f"blk.{part}.weight")[0] for part in parts])
        tensors[f"blk.{joined}.weight"] = rows, Type.Q8_0
    tensors["blk.2.nextn.enorm.weight"] = torch.ones(64), Type.F32
    metadata = metadata_of(stock, block_count=3, nextn_predict_layers=1, full_attention_interval=4)
    metadata["qwen35.attention.recurrent_layers"] = [True, False, False]
    assert_close(logits(load_exactly(write(tmp_path / "m.gguf", metadata, tensors))), logits(stock))


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_5_text", {"rope__dimension_sections": [1, 1, 1, 1]}, "cover all 4 pairs"),
        ("qwen3_5_text", {"ssm__group_count": 4}, "multiple of its 4 key heads"),
        ("qwen3_5_text", {"nextn_predict_layers": 2}, "fewer than the 2 blocks"),
        ("qwen3_5_text", {"full_attention_interval": 3}, "none of its layers has attention"),
        ("qwen3_5_text", {"attention__scale": 0.5}, "attention.scale"),
        ("qwen3_next", {"expert_weights_scale": 2.0}, "expert_weights_scale"),
        ("lfm2", {"attention__sliding_window": 4}, "span the whole context"),
        ("lfm2", {"attention__head_count_kv": [1, 2]}, "all with the same number"),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(model_type, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_gguf(write_hybrid(tmp_path / "m.gguf", hybrid_model(model_type), **changes))


def test_a_missing_or_growing_decay_is_refused(tmp_path):
    stock = hybrid_model("qwen3_5_text")
    metadata, tensors = metadata_of(stock), tensors_of(stock)
    with pytest.raises(ValueError, match="ssm_a must hold no positive"):
        load_gguf(
            write(
                tmp_path / "a.gguf", metadata, tensors | {"blk.0.ssm_a": (torch.ones(6), Type.F32)}
            )
        )
    del tensors["blk.0.ssm_dt.bias"]
    with pytest.raises(ValueError, match=r"lacks the tensor blk\.0\.ssm_dt\.bias"):
        load_gguf(write(tmp_path / "b.gguf", metadata, tensors))


@pytest.mark.parametrize(
    "transform", [TiledRows((3, 2), 6), TiledColumns((3, 2)), Decay(TiledRows((3, 2)))]
)
def test_transforms_go_both_ways(transform):
    x = torch.randn(18, 12)
    stored = transform.to_gguf(x)
    assert not torch.equal(stored, x)
    assert_close(transform.from_gguf(stored), x)
