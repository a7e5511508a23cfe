"""perplexity."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from gguf_files import TOKENS, metadata_of, small_model, write_model

import torchqkern as tq
from torchqkern.hf import load_gguf


def scores(run, files, *words):
    return json.loads(run("perplexity --json --dtype f32 -f", files.text, *words).out)


@torch.no_grad()
def predictions(model, files, size, count=None):
    """Log-probabilities and their targets, from whole chunks with no cache."""
    ids = files.tokenizer.encode(files.text.read_text("utf-8")[:-1])
    chunks = torch.tensor(
        [[0, *ids[i + 1 : i + size]] for i in range(0, len(ids) - size + 1, size)]
    )
    log_p = model(chunks[:count]).logits[:, size // 2 : -1].double().log_softmax(-1)
    return log_p.flatten(0, 1), chunks[:count, size // 2 + 1 :].flatten()


@pytest.mark.parametrize(("size", "ubatch", "count"), [(64, 512, None), (33, 7, 3), (32, 16, None)])
def test_the_second_half_of_each_chunk_is_scored(size, ubatch, count, run, files):
    losses = F.nll_loss(*predictions(files.model, files, size, count), reduction="none")
    found = scores(run, files, f"-c {size} -ub {ubatch} --chunks {count or -1} -m", files.folder)
    assert found["tokens"] == len(losses) == found["chunks"] * (size - size // 2 - 1)
    assert found["ppl"] == pytest.approx(losses.mean().exp().item(), rel=1e-4)
    error = found["ppl"] * math.sqrt(losses.var(correction=0) / (len(losses) - 1))
    assert found["ppl_error"] == pytest.approx(error, rel=1e-3)


def test_divergence_from_a_base(run, files):
    model = load_gguf(
        write_model(files.gguf.with_name("f32.gguf"), files.model, "f32"), torch.float32
    )
    tq.quantize_(model, "fp4")
    (log_q, targets), (log_p, _) = (predictions(m, files, 64) for m in (model, files.model))
    kl = F.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)
    words = "-c 64 -ub 20 --format fp4 -m", model.name_or_path, "--kl-divergence-base", files.folder
    found = scores(run, files, *words)
    expected = {
        "kl": kl.mean(),
        "kl_median": kl.quantile(0.5),
        "kl_p99": kl.quantile(0.99),
        "kl_max": kl.max(),
        "same_top": (log_p.argmax(-1) == log_q.argmax(-1)).double().mean(),
        "base_ppl": F.nll_loss(log_p, targets).exp(),
        "ppl_ratio": found["ppl"] / found["base_ppl"],
    }
    for key, value in expected.items():
        assert found[key] == pytest.approx(float(value), rel=1e-3), key
    out = run("perplexity --dtype f32 -f", files.text, *words).out
    assert f"\nPPL = {found['ppl']:.4f} +/- " in out and f"divergence = {found['kl']:.6f}" in out


def test_cache_types_are_not_the_bases(run, files):
    words = "-c 64 -m", files.gguf, "--kl-divergence-base", files.gguf
    assert scores(run, files, *words)["kl_max"] == 0
    assert scores(run, files, *words, "-ctk q4_0")["kl"] > 1e-4


def test_logits_are_held_for_one_batch_at_a_time(run, files, passes):
    scores(run, files, "-c 64 -ub 20 --chunks 1 -m", files.gguf)
    assert [(held, rows) for held, _, rows in passes] == [(0, 1), (20, 8), (40, 20), (60, 3)]


@pytest.mark.parametrize("add_bos", [True, False])
def test_a_control_token_in_the_text_is_text(add_bos, run, files, passes, tmp_path):
    metadata = metadata_of(files.model) | {"tokenizer.ggml.add_bos_token": add_bos}
    path = write_model(tmp_path / "model.gguf", small_model(), metadata=metadata)
    (tmp_path / "text").write_text("a<s>b<s>c")
    run("perplexity -c 4 -m", path, "-f", tmp_path / "text")
    chunks = [" ".join(TOKENS[token] for token in ids) for _, ids, _ in passes]
    assert chunks == (["<s> a <", "<s> b <"] if add_bos else ["a < s", "b < s"])


def test_a_base_with_another_vocabulary(run, files, tmp_path):
    words = "perplexity -c 32 -f", files.text, "-m", files.gguf, "--kl-divergence-base"
    swapped = [{"a": "b", "b": "a"}.get(token, token) for token in TOKENS]
    metadata = metadata_of(files.model) | {"tokenizer.ggml.tokens": swapped}
    path = write_model(tmp_path / "swapped.gguf", small_model(), metadata=metadata)
    run.refuses("is 'a' in the model, and 'b' in", *words, path)
    small_model(vocab_size=300).save_pretrained(tmp_path)
    files.tokenizer.save_pretrained(tmp_path)
    run.refuses("has 264 tokens, and", *words, tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [("", "one chunk needs 512"), ("-c 2", "from 3"), ("--chunks 0", "at least 1, or -1")],
)
def test_bad_options(options, cause, run, files):
    run.refuses(cause, "perplexity -f", files.text, "-m", files.gguf, options)
