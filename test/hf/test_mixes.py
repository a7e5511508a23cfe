"""Mixes and importance. If llama.cpp is on the PATH, they are compared with its own too."""

import copy
import shutil
import subprocess
import warnings
from dataclasses import replace

import gguf
import gguf_files
import hybrid_files
import latent_files
import pytest
import torch
from gguf_files import load_exactly, small_model, write_model
from tiny_models import formats, tiny_model
from transformers import AutoModelForCausalLM

import torchqkern as tq
from torchqkern._recipes import importance as measuring
from torchqkern._recipes import progress
from torchqkern._weights.mixes import MIXES
from torchqkern.hf import TorchqkernConfig, load_gguf, load_gguf_tokenizer, save_gguf

WIDE = {"hidden_size": 256, "intermediate_size": 256}
BATCHES = torch.randint(2, 200, (4, 64), generator=torch.Generator().manual_seed(0))
needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-quantize"), reason="llama.cpp is not on the PATH"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_gguf_tokenizer(write_model(tmp_path_factory.mktemp("t") / "a.gguf", small_model()))


def any_model(model_type):
    if model_type in hybrid_files.HYBRIDS:
        return hybrid_files.hybrid_model(model_type, vocab_size=len(gguf_files.TOKENS))
    if model_type in latent_files.LATENTS:
        model = latent_files.latent_model(model_type)
        model.resize_token_embeddings(len(gguf_files.TOKENS), mean_resizing=False)
        return model
    return small_model(model_type)


@torch.no_grad()
def logits(model, ids=BATCHES):
    for module in model.modules():
        if hasattr(module, "activations"):
            module.activations = "float"
    return model(ids).logits


def test_q4_k_m_is_finer_where_llama_cpp_is(tmp_path):
    with torch.device("meta"):
        model = small_model(hidden_size=256, intermediate_size=288, num_hidden_layers=8)
    tq.quantize_(model, "Q4_K_M")
    found = formats(model)
    layers = [f"model.layers.{n}" for n in range(8)]
    assert [found[f"{x}.self_attn.v_proj.weight"][1] for x in layers] == list("64464466")
    downs = [found[f"{x}.mlp.down_proj.weight"] for x in layers]
    assert downs[:2] == ["q8_0", "q5_0"]  # in place of q6_k and q4_k, which 288 does not fit
    assert (found["model.embed_tokens.weight"], found["lm_head.weight"]) == ("q4_k", "q6_k")


def test_a_config_takes_a_mix(tmp_path):
    (model := small_model("mixtral", **WIDE)).save_pretrained(tmp_path / "float")
    tq.quantize_(model, "q3_k_m", head="q8_0")
    config = TorchqkernConfig("Q3_K_M", head="q8_0")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    loaded.save_pretrained(tmp_path / "saved")
    for each in (loaded, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        assert formats(each) == formats(model) and formats(each)["lm_head.weight"] == "q8_0"
        torch.testing.assert_close(logits(each), logits(model), atol=1e-3, rtol=1e-3)


@needs_llama_cpp
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "phi3"])
def test_llama_quantize_chooses_the_same(model_type, mix, tokenizer, tmp_path):
    own = {"num_local_experts": 8} if model_type == "mixtral" else {"num_hidden_layers": 9}
    model = small_model(model_type, **WIDE | own | {"num_key_value_heads": 1})
    paths = [tmp_path / f"{name}.gguf" for name in ("imatrix", "float", "theirs", "ours")]
    tq.Importance.measure(model, BATCHES[:1]).save(paths[0])
    save_gguf(model, paths[1], tokenizer=tokenizer)
    name = "q2_k" if mix == "q2_k_m" else mix
    subprocess.run(["llama-quantize", "--imatrix", *paths[:3], name, "1"], check=True)
    tq.quantize_(model, mix)
    save_gguf(model, paths[3], tokenizer=tokenizer)
    theirs, ours = (
        {t.name: t.tensor_type for t in gguf.GGUFReader(path).tensors} for path in paths[2:]
    )
    assert ours == theirs


# One for each way to hold experts, to join or reorder tensors, and to connect layers.
TYPES = [
    "phi3",
    "qwen2_moe",
    "gpt_oss",
    "llama4_text",
    "gemma4_text",
    "qwen3_5_text",
    "deepseek_v3",
]


@pytest.mark.parametrize("model_type", TYPES)
def test_each_family_is_measured_quantized_and_saved(model_type, tokenizer, tmp_path):
    model, expected = any_model(model_type), []

    def square(_, arguments):
        expected.append(arguments[0].flatten(0, -2).square().sum(0))

    last = [x for x in model.model.layers[-1].modules() if type(x) is torch.nn.Linear][-1]
    hooks = [x.register_forward_pre_hook(square) for x in (last, model.lm_head)]
    floats = logits(model)
    for hook in hooks:
        hook.remove()
    importance = tq.Importance.measure(model, [BATCHES])
    found = [entry.sums[0].sort().values for entry in importance.entries.values()]
    for sums in (x.sort().values for x in expected):
        assert any(x.shape == sums.shape and torch.allclose(x, sums, 1e-3) for x in found)

    plain = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        tq.quantize_(plain, "q3_k_s")
        tq.quantize_(model, "q3_k_s", importance=importance)
        save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer)
    ours = logits(model)
    assert (ours - floats).abs().median() < (logits(plain) - floats).abs().median()
    torch.testing.assert_close(logits(load_exactly(tmp_path / "a.gguf")), ours, atol=5e-3, rtol=0)


def test_experts_are_counted_one_by_one():
    model, calls = small_model("mixtral"), []
    experts = model.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, arguments: calls.append(arguments)):
        logits(model)
    (x, ids, _), entries = calls[0], tq.Importance.measure(model, BATCHES).entries
    for expert in range(4):
        own = x[(ids == expert).any(-1)]
        gate, up = (own @ experts.gate_up_proj[expert].detach().T).chunk(2, -1)
        for name, given in {"up": own, "down": torch.nn.functional.silu(gate) * up}.items():
            sums, counts = entries[f"blk.1.ffn_{name}_exps.weight"]
            assert counts[expert] == len(own)
            torch.testing.assert_close(sums[expert], given.square().sum(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_quantized_and_fused_model_is_measured(model_type, tmp_path):
    path = write_model(tmp_path / "a.gguf", model := small_model(model_type))
    fused = load_gguf(path, torch.float32)
    before = logits(fused)
    found, expected = (dict(tq.Importance.measure(x, BATCHES).entries) for x in (fused, model))
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=0)
    assert torch.equal(logits(fused), before)


def test_an_expert_with_no_tokens_is_quantized_too():
    model = small_model("mixtral")
    weight = model.model.layers[0].mlp.experts.down_proj.detach()
    importance = tq.Importance.measure(model, [[5]])
    assert importance.entries["blk.0.ffn_down_exps.weight"].counts.tolist().count(0) == 2
    for each in (importance, replace(importance, batches=())):
        tq.quantize_(copied := copy.deepcopy(model), "q5_0", importance=each)
        errors = copied.model.layers[0].mlp.experts.down.dequantize() - weight
        assert (errors.norm(dim=(1, 2)) < 0.1 * weight.norm(dim=(1, 2))).all()


def test_padding_is_left_out_and_a_long_text_is_measured_in_parts(monkeypatch):
    model = small_model().train()
    whole = tq.Importance.measure(model, [BATCHES[0, :9], BATCHES[1].tolist()])
    mask = torch.arange(64) < torch.tensor([[9], [64]])
    monkeypatch.setattr(measuring, "MAX_TOKENS", 64)
    parts = tq.Importance.measure(model, [{"input_ids": BATCHES[:2], "attention_mask": mask}])
    torch.testing.assert_close(dict(parts.entries), dict(whole.entries))
    assert (parts.tokens, len(parts.batches), len(whole.batches)) == (73, 1, 2) and model.training


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", None])
def test_other_models_take_importance(model_type):
    layers = torch.nn.Embedding(200, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 32)
    model = tiny_model(model_type) if model_type else torch.nn.Sequential(*layers)
    plain, run = copy.deepcopy(model), logits if model_type else lambda x: x(BATCHES)
    floats = run(model)
    tq.quantize_(plain, "fp4", head="fp4" if model_type else None)
    importance = tq.Importance.measure(model, BATCHES)
    tq.quantize_(model, "fp4", head="fp4" if model_type else None, importance=importance)
    assert (run(model) - floats).norm() < (run(plain) - floats).norm()


def test_a_file_keeps_all_of_it_but_the_text_only_if_asked(tmp_path):
    importance = tq.Importance.measure(small_model("mixtral"), [BATCHES[0, :5], BATCHES[1]])
    importance.save(path := tmp_path / "sums.gguf")
    assert tq.Importance.load(path).batches == ()
    assert not [key for key in gguf.GGUFReader(path).fields if "torchqkern" in key]
    importance.save(path := tmp_path / "imatrix.gguf", keep_text=True)
    loaded = tq.Importance.load(path)
    torch.testing.assert_close(dict(loaded.entries), dict(importance.entries), atol=0, rtol=0)
    torch.testing.assert_close(loaded.batches, importance.batches)
    shapes = {t.name: t.shape.tolist() for t in gguf.GGUFReader(path).tensors}
    assert shapes["blk.0.ffn_up_exps.weight.in_sum2"] == [64, 4]
    assert shapes["blk.0.ffn_up_exps.weight.counts"] == [1, 4]


@needs_llama_cpp
@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_llama_imatrix_measures_the_same(model_type, tokenizer, tmp_path):
    (text := tmp_path / "text").write_text("hello there, 12 quick foxes jump over it. " * 3)
    save_gguf(model := small_model(model_type), tmp_path / "a.gguf", tokenizer=tokenizer)
    command = ["llama-imatrix", "-m", tmp_path / "a.gguf", "-f", text, "-o", tmp_path / "i.gguf"]
    command += ["-c", "32", "-b", "32", "--chunks", "1", "-t", "1", "--no-ppl"]
    subprocess.run(command, check=True)
    theirs = tq.Importance.load(tmp_path / "i.gguf")
    ours = tq.Importance.measure(model, [tokenizer.encode(text.read_text())[:32]])
    del ours.entries["output.weight"]
    no_routers = {name: x for name, x in theirs.entries.items() if "gate_inp" not in name}
    torch.testing.assert_close(dict(ours.entries), no_routers, rtol=0.02, atol=1e-2)


def test_a_bar_counts_every_weight(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LEAST_WEIGHTS", 0)
    model = small_model()
    tq.quantize_(model, "q4_0", importance=tq.Importance.measure(model, BATCHES))
    err = capsys.readouterr().err
    assert "Measuring importance: 100%" in err and "Quantizing: 100%" in err


def test_bad_input_changes_nothing(tmp_path):
    model = small_model()
    for batches, error, message in [
        ("some text", TypeError, "iterable of token ids"),
        (["some text"], TypeError, "each batch must be token ids"),
        ([], ValueError, "no tokens"),
        ([[1, 9999]], ValueError, "token ids must be from 0 to 263"),
    ]:
        with pytest.raises(error, match=message):
            tq.Importance.measure(model, batches)
    other = tq.Importance.measure(small_model(intermediate_size=128), BATCHES)
    with pytest.raises(ValueError, match="importance is of another model"):
        tq.quantize_(model, "q4_k_m", importance=other)
    with pytest.raises(TypeError, match=r"Importance\.load"):
        tq.quantize_(model, "q4_k_m", importance="imatrix.gguf")
    with pytest.raises(ValueError, match="The mixes are q2_k_s"):
        tq.quantize_(model, "q4_k_xl")
    with pytest.raises(ValueError, match="give a format, such as q4_k"):
        tq.quantize_(torch.nn.Linear(256, 8), "q4_k_m")
    with pytest.raises(ValueError, match="not 'imatrix'"):
        tq.Importance.load(write_model(tmp_path / "a.gguf", small_model()))
    importance = tq.Importance.measure(model, BATCHES)
    model.model.layers[1].input_layernorm.weight.data[0] = torch.inf
    with pytest.raises(ValueError, match="activations are not finite"):
        tq.quantize_(model, "q4_k_m", importance=importance)
    assert not any(formats(model).values())
