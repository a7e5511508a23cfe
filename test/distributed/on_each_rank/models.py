"""shard_ on small transformers models, against the models that they were."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
from gguf_files import MODELS, small_model, write_model
from ranks import RANK, bytes_of
from support import assert_near, assert_same
from tiny_models import tiny_model

import torchqkern as tq
from torchqkern.distributed import shard_
from torchqkern.hf import QuantCache, load_gguf, optimize_
from torchqkern.hf.decoder import native as fused_layer
from torchqkern.hf.gguf import model as gguf_model

IDS = torch.arange(3, 27).view(2, 12)
# Three key heads, and three blocks of features in the MLP: neither splits evenly.
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}


def pair(model, format="fp6"):
    """(whole, sharded, how). With FPx's float activations they agree closely."""
    tq.quantize_(model, format, head=format)
    sharded = copy.deepcopy(model)
    return model, sharded, shard_(sharded)


@torch.no_grad()
def assert_agree(sharded, whole):
    assert_near(sharded(IDS).logits, whole(IDS).logits)


def assert_gradients_agree(sharded, whole):
    for model in (whole, sharded):
        model(IDS, labels=IDS).loss.backward()
    for name, parameter in sharded.named_parameters():
        if parameter.requires_grad and not name.endswith("bias"):
            assert_near(parameter.grad, whole.get_parameter(name).grad, slack=10)


@pytest.mark.parametrize("model_type", MODELS)
def test_each_architecture_gives_its_logits_and_gradients(model_type):
    whole, sharded, how = pair(small_model(model_type, **UNEVEN))
    is_paired = model_type != "phi3"  # whose fused projections are gathered
    assert how["model.layers.0.self_attn.o_proj"] == ("row" if is_paired else "column, gathered")
    assert_agree(sharded, whole)
    assert_gradients_agree(sharded, whole)


@pytest.mark.parametrize("assign", [False, True])
def test_the_norms_of_heads_have_whole_gradients_after_loading(assign):
    whole, sharded, _ = pair(small_model("qwen3"))
    sharded.load_state_dict(copy.deepcopy(whole.state_dict()), assign=assign)
    assert_gradients_agree(sharded, whole)


def test_an_unknown_architecture_with_sinks_and_biases():
    whole, sharded, how = pair(tiny_model("gpt_oss"))
    assert set(how.values()) == {"column, gathered", "experts"}
    assert_agree(sharded, whole)


def test_the_result_tells_how_each_layer_is_split():
    _, _, how = pair(small_model("qwen2", num_hidden_layers=1, intermediate_size=32), "q4_0")
    assert {name.rpartition(".")[2]: outcome for name, outcome in how.items()} == {
        **dict.fromkeys(["embed_tokens", "lm_head"], "whole: tied to another module"),
        **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "column"),
        "o_proj": "row",
        **dict.fromkeys(["gate_proj", "up_proj", "down_proj"], "column, gathered"),  # one block
    }


def test_a_layer_takes_two_all_reduces(monkeypatch):
    _, sharded, _ = pair(small_model("mixtral"))
    calls, all_reduce = [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda *a, **k: calls.append(all_reduce(*a, **k)))
    sharded(IDS)
    assert len(calls) == 1 + 2 * sharded.config.num_hidden_layers  # the first compares the tokens


@pytest.mark.parametrize("optimize_first", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3", "granitemoe"])
def test_generate_with_optimize_caches_only_its_own_heads(model_type, optimize_first, monkeypatch):
    whole = small_model(model_type, **UNEVEN)
    tq.quantize_(whole, "fp6")
    sharded = copy.deepcopy(whole)
    for step in (optimize_, shard_) if optimize_first else (shard_, optimize_):
        step(sharded)
        assert_agree(sharded, whole)
    calls, run = [], fused_layer.NativeLayer.run
    monkeypatch.setattr(fused_layer.NativeLayer, "run", lambda *a: calls.append(1) or run(*a))
    cache = QuantCache(sharded.config, "f32", "f32")
    tokens = sharded.generate(IDS, cache=cache, max_new_tokens=4)
    assert_same(tokens, whole.generate(IDS, max_new_tokens=4))
    assert calls and cache.layers[0].keys.shape[1] == [2, 1][RANK]


def test_compile():
    whole, sharded, _ = pair(small_model("mixtral", num_hidden_layers=1))
    assert_agree(torch.compile(sharded, fullgraph=True, backend="eager"), whole)


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_a_gguf_file_is_sharded_as_it_is_read(model_type, tmp_path, monkeypatch):
    path = write_model(tmp_path / "model.gguf", small_model(model_type, num_hidden_layers=4))
    whole, later = load_gguf(path), load_gguf(path)
    shard_(later)
    built, peaks, compute_buffers = [], [], gguf_model.compute_buffers

    def measured(part, group):
        peaks.append(sum(p.nbytes for p in built[0].parameters() if not p.is_meta))
        return shard_(part, group)

    monkeypatch.setattr(
        gguf_model, "compute_buffers", lambda m, d: built.append(m) or compute_buffers(m, d)
    )
    monkeypatch.setattr(gguf_model, "shard_", measured)
    at_once = load_gguf(path, shard_over=dist.group.WORLD)
    assert 0 < max(peaks) < 0.8 * bytes_of(whole, "")
    assert list(at_once.state_dict()) == list(later.state_dict())
    assert_same(at_once(IDS).logits, later(IDS).logits)
    assert_near(at_once(IDS).logits, whole(IDS).logits, "int8")


def test_lora_trains_as_in_one_process_and_saves_whole(tmp_path):
    base = small_model()
    tq.quantize_(base, "fp6")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    whole = peft.get_peft_model(copy.deepcopy(base), config)
    sharded = copy.deepcopy(whole)
    assert "row" in shard_(sharded).values()  # the MLP has no adapter
    for model in (whole, sharded):
        model(IDS, labels=IDS).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    sharded.save_pretrained(tmp_path)
    assert_agree(peft.PeftModel.from_pretrained(base, tmp_path), whole)


def test_lora_after_sharding_is_refused():
    _, sharded, _ = pair(small_model())
    with pytest.raises(ValueError, match=r"RowParallelLinear.* is not supported"):
        peft.get_peft_model(sharded, peft.LoraConfig(target_modules=["o_proj"]))


def test_save_pretrained_writes_nothing(tmp_path):
    _, sharded, _ = pair(small_model())
    for model in (sharded, sharded.model):
        with pytest.raises(ValueError, match="one rank's part of its weights"):
            model.save_pretrained(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_every_rank_may_save_the_whole_model_in_one_folder(tmp_path):
    model = small_model()
    tq.quantize_(model, "fp6")
    folder = [tmp_path]
    dist.broadcast_object_list(folder)
    model.save_pretrained(folder[0])
    dist.barrier()
    assert_agree(type(model).from_pretrained(folder[0]), model)


def test_sharding_in_inference_mode_and_casting_afterwards():
    with torch.inference_mode():
        whole, sharded, _ = pair(small_model("qwen3_moe", attention_bias=True))
        assert_agree(sharded, whole)
        assert_agree(sharded.to(torch.float16), whole.to(torch.float16))


def test_a_model_made_in_inference_mode_is_sharded_outside_it():
    with torch.inference_mode():
        model = small_model("qwen3")
        tq.quantize_(model, "fp6", head="fp6")
        expected = model(IDS).logits
    shard_(model)
    with torch.inference_mode():
        assert_near(model(IDS).logits, expected)


def test_experts_that_are_kept_on_the_cpu_stay_so():
    model = small_model("mixtral")
    tq.quantize_(model, "fp6")
    experts = model.model.layers[0].mlp.experts
    experts.keep_on_cpu = True
    with pytest.raises(ValueError, match="keep_on_cpu"):
        tq.distributed.ParallelExperts(experts)
    how = shard_(model)
    assert how["model.layers.0.mlp.experts"] == "whole: kept on the CPU"
    assert how["model.layers.1.mlp.experts"] == "experts"
    assert model.to("meta").lm_head.weight.is_meta and experts.down.is_cpu


def test_a_second_call_changes_nothing():
    whole, sharded, how = pair(small_model("qwen3"))
    assert shard_(sharded, dist.group.WORLD) == how
    assert_agree(sharded, whole)
    with pytest.raises(ValueError, match="already sharded over another group"):
        shard_(sharded, dist.new_group([0, 1]))


def test_ranks_with_different_weights_are_refused():
    model = small_model()
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[3, 3] += RANK
    tq.quantize_(model, "q8_0")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj\.weight differs between ranks"):
        shard_(model)


def test_ranks_that_sample_apart_are_stopped():
    whole, sharded, _ = pair(small_model())
    options = {"do_sample": True, "min_new_tokens": 8, "max_new_tokens": 8}
    samples = [torch.manual_seed(5) and m.generate(IDS, **options) for m in (sharded, whole)]
    assert_same(*samples)
    torch.manual_seed(RANK)
    with pytest.raises(RuntimeError, match="must be given the same tokens"):
        sharded.generate(IDS, **options)


def test_different_tokens_are_stopped_whatever_the_embedding_is_called():
    _, sharded, _ = pair(tiny_model("gpt_neox"))
    with pytest.raises(RuntimeError, match="must be given the same tokens"):
        sharded(IDS + RANK)


def test_the_default_group_is_the_one_of_the_time_of_sharding():
    _, sharded, _ = pair(small_model())
    assert sharded.lm_head.group is dist.group.WORLD


def test_a_model_with_nothing_quantized_is_refused():
    with pytest.raises(ValueError, match="no quantized weight"):
        shard_(small_model())
