"""save_gguf and save_gguf_adapter. If llama.cpp is on the PATH, it runs the files too."""

import shutil
import subprocess
import warnings

import gguf
import gguf_files
import hybrid_files
import latent_files
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_files import load_exactly, small_model, write_model
from tiny_models import byte_tokenizer, tiny_model
from tokenizers import Tokenizer, models, normalizers

import torchqkern as tq
from torchqkern.hf import load_gguf, load_gguf_tokenizer, save_gguf, save_gguf_adapter

TYPES = [*gguf_files.MODELS, *gguf_files.FAMILIES, *hybrid_files.HYBRIDS, *latent_files.LATENTS]
IDS = torch.arange(3, 23)[None]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
ORIGINAL = {"rope_theta": 1e4, "original_max_position_embeddings": 16}


def model_and_file(model_type, path):
    """The float model, rounded to the q8_0 file that the tests' own writer makes of it."""
    if model_type in hybrid_files.HYBRIDS:
        model = hybrid_files.hybrid_model(model_type, vocab_size=len(gguf_files.TOKENS))
        return model, hybrid_files.write_hybrid(path, model)
    if model_type in latent_files.LATENTS:
        model = latent_files.latent_model(model_type)
        model.resize_token_embeddings(len(gguf_files.TOKENS), mean_resizing=False)
        return model, latent_files.write_latent(path, model)
    model = small_model(model_type)
    return model, write_model(path, model)


def tensors(path):
    found = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in found}


@torch.no_grad()
def logits(model):
    for module in model.modules():
        if hasattr(module, "activations"):
            module.activations = "float"
    return model(IDS).logits


def assert_runs_alike(path, model):
    torch.testing.assert_close(logits(load_exactly(path)), logits(model), atol=2e-3, rtol=2e-3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("saving") / "llama.gguf", small_model())


@pytest.fixture(scope="module")
def tokenizer(llama):
    return load_gguf_tokenizer(llama)


@pytest.mark.parametrize("model_type", TYPES)
def test_each_architecture_is_saved(model_type, tokenizer, tmp_path):
    model, source = model_and_file(model_type, tmp_path / "source.gguf")
    save_gguf(load_gguf(source), tmp_path / "again.gguf")  # in BF16, which rounds its norms
    assert (tmp_path / "again.gguf").read_bytes() == source.read_bytes()

    save_gguf(model, tmp_path / "float.gguf", tokenizer=tokenizer)
    assert_runs_alike(tmp_path / "float.gguf", model)
    ours, theirs = tensors(tmp_path / "float.gguf"), tensors(source)
    if any("gate_up_exps" in name for name in theirs):
        ours, theirs = ({k: v for k, v in x.items() if "_exps" not in k} for x in (ours, theirs))
    assert {name: x[1] for name, x in ours.items()} == {name: x[1] for name, x in theirs.items()}

    tq.quantize_(model, "q5_0")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cuts through their blocks")
        save_gguf(model, tmp_path / "q5_0.gguf", tokenizer=tokenizer)
    assert_runs_alike(tmp_path / "q5_0.gguf", model)


@pytest.mark.parametrize(
    ("model_type", "rope"),
    [
        ("llama", LLAMA3),
        ("llama", {"rope_type": "linear", "factor": 2.0}),
        ("qwen2", {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5}),
        ("phi3", LONG),
    ],
)
def test_rope_scaling_is_saved(model_type, rope, tokenizer, tmp_path):
    own = {"original_max_position_embeddings": 16} if model_type == "phi3" else {}
    model = small_model(model_type, rope_parameters=ORIGINAL | rope, **own)
    save_gguf(model, tmp_path / "a.gguf", tokenizer=tokenizer)
    assert_runs_alike(tmp_path / "a.gguf", model)


def test_a_changed_model_keeps_the_rest_of_its_file(llama, tmp_path):
    path = shutil.copy(llama, tmp_path / "a.gguf")
    model, tokenizer = load_gguf(path), load_gguf_tokenizer(path)
    tokenizer.chat_template = "new"
    for _ in range(2):  # the second time, its file is the one that it wrote
        model.model.norm.weight.data += 1
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            save_gguf(model, path, tokenizer=tokenizer)
    before, after = tensors(llama), tensors(path)
    assert [name for name in before if before[name] != after[name]] == ["output_norm.weight"]
    assert torch.equal(load_gguf(path).model.norm.weight, model.model.norm.weight)
    assert load_gguf_tokenizer(path).chat_template == "new"


def test_a_model_that_left_its_file_behind_is_saved(llama, tokenizer, tmp_path):
    path = shutil.copy(llama, tmp_path / "a.gguf")
    model = load_exactly(path)
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    save_gguf(model, tmp_path / "b.gguf")
    assert_runs_alike(tmp_path / "b.gguf", model)
    path.unlink()
    with pytest.warns(UserWarning, match="is gone"), pytest.raises(ValueError, match="tokenizer"):
        save_gguf(model, path)
    with pytest.warns(UserWarning, match="is gone"):
        save_gguf(model, path, tokenizer=tokenizer)
    assert tensors(path) == tensors(tmp_path / "b.gguf")


def test_nvfp4_keeps_its_scales(tokenizer, tmp_path):
    source = small_model("mixtral", hidden_size=256, intermediate_size=64)
    stored = gguf_files.tensors_of(source, lambda name: "nvfp4" if "blk" in name else "q8_0")
    stored["blk.0.attn_q.input_scale"] = stored["blk.0.attn_q.scale"]
    path = gguf_files.write(tmp_path / "a.gguf", gguf_files.metadata_of(source), stored)
    model, saved = load_exactly(path), tmp_path / "b.gguf"
    save_gguf(model, saved)
    assert saved.read_bytes() == path.read_bytes()

    attention = model.model.layers[0].self_attn
    attention.q_proj = torch.nn.Linear(256, attention.q_proj.out_features, bias=False)
    save_gguf(model, saved)
    gone = {"blk.0.attn_q.scale", "blk.0.attn_q.input_scale"}
    assert tensors(path).keys() - tensors(saved).keys() == gone
    assert_runs_alike(saved, model)

    del model.model.layers[1]  # so that it is laid out anew
    model.config.num_hidden_layers = 1
    save_gguf(model, saved)
    assert_runs_alike(saved, model)

    blocks = attention.k_proj.weight.to_ggml()
    uneven = tq.QuantTensor.from_ggml(blocks, "nvfp4", row_scales=torch.rand(len(blocks)))
    attention.k_proj.weight.data = uneven
    with pytest.raises(ValueError, match="have several scales"):
        save_gguf(model, saved)


def test_sentencepiece_gets_scores_from_its_merges(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁abc"]
    merges = [("b", "c"), ("▁", "a"), ("a", "b")]
    ids = {piece: n for n, piece in enumerate(pieces + ["".join(pair) for pair in merges[::-1]])}
    backend = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)
    save_gguf(small_model(vocab_size=288), tmp_path / "a.gguf", tokenizer=tokenizer)
    text = "cabc ab cab é"
    assert load_gguf_tokenizer(tmp_path / "a.gguf").encode(text) == tokenizer.encode(text)


def fp6():
    model = small_model()
    tq.quantize_(model, "fp6")
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (fp6, "is fp6_e3m2, and GGUF has no FPx format"),
        (lambda: small_model(hidden_act="relu"), "hidden_act is 'relu', and would be read as"),
        (lambda: small_model("gemma2", query_pre_attn_scalar=7), "query_pre_attn_scalar is 7"),
        (lambda: small_model("qwen3_moe", norm_topk_prob=False), "norm_topk_prob is False"),
        (lambda: small_model("qwen3_moe", mlp_only_layers=[1]), "cannot hold this model"),
        (lambda: small_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic"),
        (lambda: small_model(vocab_size=260), "the model embeds 260 tokens"),
        (lambda: small_model().model, "has no head"),
        (lambda: small_model().to("meta"), "meta device"),
        (lambda: tiny_model("gpt_neox"), "a gpt_neox model cannot be saved as GGUF"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(make, message, tokenizer, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(b"earlier")
    with pytest.raises(ValueError, match=message):
        save_gguf(make(), path, tokenizer=tokenizer)
    assert [(x, x.read_bytes()) for x in tmp_path.iterdir()] == [(path, b"earlier")]


def test_an_interrupted_write_leaves_the_target(llama, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (path := tmp_path / "a.gguf").write_bytes(b"earlier")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_gguf(load_gguf(llama), path)
    assert [(x, x.read_bytes()) for x in tmp_path.iterdir()] == [(path, b"earlier")]
    with pytest.raises(IsADirectoryError):
        save_gguf(load_gguf(llama), tmp_path)
    with pytest.raises(ValueError, match="must be BPE with merges"):
        save_gguf(small_model(), path, tokenizer=byte_tokenizer())


EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTED = {
    "llama": {"target_modules": ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"]}
    | {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True},
    "qwen3_moe": {"target_modules": ["v_proj"]} | EXPERTS,
    "gpt_oss": {"target_modules": ["v_proj"]} | EXPERTS,
    "qwen3_5_text": {"target_modules": ["in_proj_qkv", "out_proj"]},
}


def adapted(model, **options):
    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("model_type", ADAPTED)
def test_an_adapter_is_the_difference_of_two_files(model_type, tokenizer, tmp_path):
    model, _ = model_and_file(model_type, tmp_path / "source.gguf")
    save_gguf(model, tmp_path / "base.gguf", tokenizer=tokenizer)
    model = adapted(model, **ADAPTED[model_type])
    save_gguf_adapter(model, tmp_path / "lora.gguf")
    save_gguf(model.merge_and_unload(), tmp_path / "merged.gguf", tokenizer=tokenizer)
    readers = [gguf.GGUFReader(tmp_path / f"{name}.gguf") for name in ("base", "merged", "lora")]
    base, merged, lora = ({t.name: t.data for t in reader.tensors} for reader in readers)
    alpha = readers[2].get_field("adapter.lora.alpha").contents()
    for name, weight in base.items():
        if f"{name}.lora_a" in lora:
            a, b = lora.pop(f"{name}.lora_a"), lora.pop(f"{name}.lora_b")
            change = a @ b.T if name == "token_embd.weight" else b @ a
            weight = weight + change * alpha / b.shape[-1]
        np.testing.assert_allclose(weight, merged[name], atol=1e-5, err_msg=name)
    assert not lora


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, "no use_dora"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, "no modules_to_save"),
        ({"target_modules": ["lm_head"]}, "tied to its embedding"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_that_llama_cpp_lacks_is_refused(options, message, tmp_path):
    model = adapted(small_model("qwen2"), **options)
    with pytest.raises(ValueError, match=message):
        save_gguf_adapter(model, tmp_path / "a.gguf")
    with pytest.raises(TypeError, match="merge_and_unload"):
        save_gguf(model, tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


def llama_cpp_perplexity(path, text, *options):
    command = ["llama-perplexity", "-m", path, "-f", text, "-c", "32", "-b", "32", "--chunks", "2"]
    command += ["-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", *options]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-1500:]
    return float(done.stdout.partition("[2]")[2].partition(",")[0])


@torch.no_grad()
def perplexity(model, ids):
    """As llama.cpp's: over the second half of each chunk, which starts with BOS."""
    chunks = torch.tensor(ids[:64]).view(2, 32).index_fill(1, torch.tensor(0), ids[0])
    predicted = model(chunks).logits[:, 16:-1].flatten(0, 1)
    return torch.nn.functional.cross_entropy(predicted, chunks[:, 17:].flatten()).exp().item()


# llama.cpp has no window in these, and has its own chunks and layers without RoPE.
AS_LLAMA_CPP = {name: {"sliding_window": None} for name in ("mistral", "phi3")}
AS_LLAMA_CPP |= {"llama4_text": {"attention_chunk_size": 8192}, "smollm3": {"no_rope_layers": None}}


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH")
@pytest.mark.parametrize("model_type", TYPES)
def test_llama_cpp_computes_the_same(model_type, tokenizer, tmp_path):
    (text := tmp_path / "text").write_text("hello there, 12 quick foxes jump over it. " * 3)
    ids = tokenizer.encode(text.read_text())
    if model_type in AS_LLAMA_CPP:
        model = small_model(model_type, **AS_LLAMA_CPP[model_type])
    elif model_type in hybrid_files.HYBRIDS:  # it takes only the proportions of the real ones
        options = {"head_dim": 16} if model_type == "lfm2" else {"linear_value_head_dim": 16}
        model = hybrid_files.hybrid_model(model_type, vocab_size=len(tokenizer), **options)
    else:
        model, _ = model_and_file(model_type, tmp_path / "source.gguf")
    if model_type == "deepseek_v2":  # it ranks groups of experts as V3 does
        model.config.topk_method = model.model.layers[1].mlp.gate.topk_method = "greedy"
    save_gguf(model, path := tmp_path / "a.gguf", tokenizer=tokenizer)
    assert llama_cpp_perplexity(path, text) == pytest.approx(perplexity(model, ids), rel=5e-3)
    if model_type in ADAPTED:
        model = adapted(model, **ADAPTED[model_type])
        save_gguf_adapter(model, lora := tmp_path / "lora.gguf")
        found = llama_cpp_perplexity(path, text, "--lora", lora)
        assert found == pytest.approx(perplexity(model, ids), rel=5e-3)
