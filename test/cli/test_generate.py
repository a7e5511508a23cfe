"""generate."""

import argparse
import io
import re
import shutil
import sys

import huggingface_hub
import pytest
import torch
from gguf_files import small_model, write_model
from tiny_models import byte_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from torchqkern.cli import _sampling
from torchqkern.cli._engine import Engine
from torchqkern.hf import QuantCache, load_gguf

GREEDY = "generate --temp 0 --dtype f32"


@torch.no_grad()
def expected(model, tokenizer, ids, count, **options):
    output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True) + "\n"


def test_it_answers_as_transformers_does(run, files):
    ids = files.tokenizer.encode("user: hello<|im_end|>assistant: ")
    _, out, err = run(GREEDY, "-p hello -n 12 -ub 5 -m", files.folder)
    assert out == expected(files.model, files.tokenizer, ids, 12)
    rate = r"tokens, [\d,.]+ tokens/s"
    assert re.fullmatch(
        rf"prompt: {len(ids)} {rate}; decode: 11 {rate}; KV cache: f32/f32.*\n", err
    )


def test_a_gguf_file_runs_with_the_cache_types_given(run, files):
    model = load_gguf(files.gguf, torch.float32, attn_implementation="torchqkern")
    cache, ids = QuantCache(model.config, "q8_0", "q4_0"), files.tokenizer.encode("hello")
    done = run(GREEDY, "-p hello -no-cnv -n 12 -ctk q8_0 -ctv q4_0 --no-optimize -m", files.gguf)
    assert done.out == expected(model, files.tokenizer, ids, 12, cache=cache)
    assert "q8_0/q4_0" in done.err


def test_a_hub_repository_and_a_file_in_it(run, files, monkeypatch):
    hub = {("someone/small", "q8.gguf"): str(files.gguf)}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names, **_: hub[names])
    from_hub = run(GREEDY, "-p hello -n 5 -hf someone/small -hff q8.gguf")
    assert from_hub.out == run(GREEDY, "-p hello -n 5 -m", files.gguf).out
    run.refuses("q4.gguf could not be downloaded", GREEDY, "-p a -hf someone/small -hff q4.gguf")


def test_what_the_model_is_given(run, files, passes, tmp_path, monkeypatch):
    def prompt(*words):
        run("generate -n 1 -m", files.gguf, *words)
        return files.tokenizer.decode(passes[-1][1])

    (tmp_path / "own.jinja").write_text("{{ bos_token }}[{{ messages[-1].content }}]\n")
    assert prompt("-p a -no-cnv") == "<s>a"
    assert prompt("-p a -sys b") == "<s>system: b<|im_end|>user: a<|im_end|>assistant: "
    assert prompt("-p a -sysf", files.text).startswith("<s>system: hello, line 0")
    assert prompt("-p a --chat-template-file", tmp_path / "own.jinja") == "<s>[a]"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\r\nb\n\n")))
    assert prompt("-no-cnv -f -") == "<s>a\nb\n"


def test_text_is_printed_before_the_answer_ends(run, files, monkeypatch, capsys):
    printed, word = [], files.tokenizer.convert_tokens_to_ids("hello")
    choose = lambda *_: printed.append(capsys.readouterr().out) or word  # noqa: E731
    monkeypatch.setattr(_sampling.Sampler, "__call__", choose)
    run("generate -p a -n 3 -m", files.gguf)
    assert printed == ["", "hello", "hello"]


def test_any_end_token_stops_it(run, files, passes, tmp_path):
    run(GREEDY, "-p hello -n 4 -m", files.folder)
    third = passes[3][1][0]
    folder = shutil.copytree(files.folder, tmp_path / "model")
    GenerationConfig(eos_token_id=[1, third]).save_pretrained(folder)
    assert "decode: 2 tokens" in run(GREEDY, "-p hello -m", folder).err
    assert "decode: 8 tokens" in run(GREEDY, "-p hello -n 9 --ignore-eos -m", folder).err


def test_a_token_that_the_model_suppresses_is_never_chosen(run, files, passes, tmp_path):
    run(GREEDY, "-p hello -n 2 -m", files.folder)
    first = passes[-1][1]
    folder = shutil.copytree(files.folder, tmp_path / "model")
    GenerationConfig(suppress_tokens=first).save_pretrained(folder)
    run(GREEDY, "-p hello -n 2 --ignore-eos -m", folder)
    assert len(passes) == 4 and passes[-1][1] != first


def test_a_full_context_stops_it(run, files):
    err = run(GREEDY, "-p a -no-cnv --ignore-eos -c 6 -m", files.gguf).err
    assert "stopped at 6 tokens, which fill --ctx-size" in err and "decode: 3 tokens" in err
    assert "trained for 512" in run(GREEDY, "-p a -n 1 -c 600 -m", files.gguf).err


@pytest.mark.parametrize(
    ("architecture", "types", "tokens"),
    [
        ("llama", "", 8192 // (2 * 2 * 2 * 16 * 2)),  # layers, keys and values, heads, size, bytes
        ("llama", "-ctk q8_0 -ctv q4_0", 8192 // (2 * 2 * (34 + 18))),  # padded to one block
        ("gemma2", "", 8192 // (2 * 2 * 32 * 2) - 11),  # the other layer slides, in 11 positions
    ],
)
def test_the_cache_stays_under_its_cap(architecture, types, tokens, run, tmp_path, monkeypatch):
    sizes, forward = [], Engine.forward

    def watching(engine, ids):
        logits = forward(engine, ids)
        sizes.append(engine.cache.nbytes)
        return logits

    monkeypatch.setattr(Engine, "forward", watching)
    path = write_model(tmp_path / "model.gguf", small_model(architecture))
    err = run(
        "generate -p abcdefghi -no-cnv --ignore-eos -ub 4 --kv-memory 8K", types, "-m", path
    ).err
    assert f"stopped at {tokens} tokens, which fill --kv-memory" in err
    assert 0.95 * 8192 < max(sizes) <= 8192


def test_a_seed_repeats_an_answer(run, files):
    a, b, c = (run("generate -p a -n 12 -m", files.gguf, "-s", seed).out for seed in (1, 1, 2))
    assert a == b != c


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ("", [0.5, 0.3, 0.15, 0.05]),
        ("--top-k 2", [0.625, 0.375, 0, 0]),
        ("--top-k -1", [0.5, 0.3, 0.15, 0.05]),
        ("--temp 0 --repeat-penalty 3 --repeat-last-n -1", [0, 0, 1, 0]),
        ("--top-p 0.7", [0.625, 0.375, 0, 0]),
        ("--min-p 0.2", [0.526, 0.316, 0.158, 0]),
        ("--min-p 0.5 --temp 0.5", [0.735, 0.265, 0, 0]),  # the temperature comes last
        ("--temp 1e-40", [1, 0, 0, 0]),
        ("--temp 0 --ignore-eos", [0, 1, 0, 0]),
        ("--temp 0 --repeat-penalty 3", [0, 0, 1, 0]),
        ("--temp 0 --repeat-penalty 3 --repeat-last-n 1", [0, 1, 0, 0]),
    ],
)
def test_sampling(options, chances):
    parser = argparse.ArgumentParser()
    _sampling.add_arguments(parser)
    args = parser.parse_args(f"--temp 1 --top-k 0 --top-p 1 --min-p 0 -s 0 {options}".split())
    sample, logits = _sampling.Sampler(args, [0]), torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    counts = torch.tensor([sample(logits, [1, 0]) for _ in range(600)]).bincount(minlength=4)
    assert (counts / 600).tolist() == pytest.approx(chances, abs=0.05)
    assert (counts > 0).tolist() == [chance > 0 for chance in chances]


@pytest.mark.parametrize("architecture", ["gpt2", "bloom", "mamba"])
def test_other_architectures_run(architecture, run, tmp_path):
    sizes = {"vocab_size": 260, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": 256, "eos_token_id": 257, "initializer_range": 0.5}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes, **ids))
    tokenizer = byte_tokenizer()
    model.eval().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    _, out, err = run(GREEDY, "-p hello -n 8 -m", tmp_path)
    assert f"warning: optimize_ takes no {architecture} model" in err
    assert out == expected(model, tokenizer, tokenizer.encode("hello"), 8)
    run.refuses("this model has none", GREEDY, "-p a -sys b -m", tmp_path)
    if architecture == "gpt2":
        run.refuses("trained for 1,024", GREEDY, "-p a -c 2000 --no-optimize -m", tmp_path)
    else:
        for option in ("-ctk q8_0", "--kv-memory 1M"):
            run.refuses(
                "keeps its own attention", GREEDY, "-p a --no-optimize -m", tmp_path, option
            )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "-p/--prompt -f/--file is required"),
        (["-p", ""], "the prompt is empty"),
        (["-p", "caf\udce9"], "--prompt is not"),
        ("-p a -fa on -sm row", "unrecognized arguments: -fa on -sm row"),
        ("-p a -f a.txt", "not allowed with"),
        ("-p a -sys b -no-cnv", "a system prompt needs a chat template"),
        ("-p abcdef -no-cnv -c7", "the prompt has 7 tokens, and --ctx-size allows 7"),
        ("-p abcdef --kv-memory 1K", "--kv-memory allows 4"),
        ("-p a --kv-memory 512", "a size with a unit"),
        ("-p a --temp nan", "--temp/--temperature: must be a number"),
        ("-p a --top-p 1,5", "--top-p: must be a number from 0 to 1"),
        ("-p a -n -3", "from -1"),
        ("-p a -ctk q4_k", "must be one of f32, f16, bf16, q8_0"),
        ("-p a --dtype int8", "must be one of bf16, f32, f16"),
        ("-p a -hf a/b", "--model or --hf-repo, not both"),
        ("-p a -hff a.gguf", "--hf-file needs --hf-repo"),
    ],
)
def test_bad_options(options, cause, run, files):
    run.refuses(cause, "generate -m", files.gguf, options)


def test_a_template_that_fails(run, files, tmp_path):
    path = tmp_path / "own.jinja"
    for content, cause in [
        ("{% if", "the chat template failed"),
        ("", "is empty"),
        ("{{ 'a b ' * 300000 }}", "it wrote 1,200,000 characters"),
    ]:
        path.write_text(content)
        for model in (files.gguf, files.folder):
            run.refuses(cause, "generate -p a -m", model, "--chat-template-file", path)
