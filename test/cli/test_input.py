"""What the commands share: bad models, text as Windows saves it, messages and missing packages."""

import json
import shutil
import struct
import subprocess
import sys

import pytest
import torch
from gguf_files import small_model, write_model
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from torchqkern import cli

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(params=["generate -p a -n 2", "perplexity -c 64 -f {}", "bench -p 2 -n 1 -r 1"])
def command(request, files):
    return [word.format(files.text) for word in request.param.split()]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: b"GGUF\x09" + data[5:], "version 9"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "tensors"),
        (lambda data: data.replace(b"llama", b"ollie"), "ollie"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.7.ffn_up"), "inconsistent"),
    ],
)
def test_a_bad_gguf_file(damage, cause, command, run, files, tmp_path):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(files.gguf.read_bytes()))
    run.refuses(cause, command, "-m", path)


def test_a_missing_shard(command, run, tmp_path):
    write_model(tmp_path / "split.gguf", small_model(), split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    second.unlink()
    run.refuses(f"{second} is missing", command, "-m", first)


def test_no_model(command, run, files, tmp_path):
    run.refuses("name a model", command)
    run.refuses("--hf-repo must be USER/MODEL", command, "-hf a:Q8_0")
    run.refuses("absent.gguf does not exist", command, "-m absent.gguf")
    run.refuses("absent does not exist", command, "-m", tmp_path / "absent")
    run.refuses("name a GGUF file in it", command, "-m", files.gguf.parent)


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(LFS_POINTER), "header"),
        (edit_config(model_type="ollie"), "ollie"),
        (edit_config(num_hidden_layers=3), "lacks 9 of the model's weights"),
        (edit_config(intermediate_size=32), "is (64, 96), and its config says (64, 32)"),
    ],
)
def test_a_bad_folder(damage, cause, run, files, tmp_path):
    folder = shutil.copytree(files.folder, tmp_path / "model")
    damage(folder)
    run.refuses(cause, "generate -p a -m", folder)
    run.refuses(cause, "quantize", folder, tmp_path / "output", "q8_0")
    assert not (tmp_path / "output").exists()


def test_a_tokenizer_that_is_missing_or_too_large(run, files, tmp_path):
    small_model(vocab_size=100).save_pretrained(tmp_path)
    run.refuses("cannot load the tokenizer", "generate -p a -m", tmp_path)
    files.tokenizer.save_pretrained(tmp_path)
    run.refuses("and the model has 100", "generate -p hello -m", tmp_path)
    run.refuses("and the model has 100", "perplexity -c 32 -f", files.text, "-m", tmp_path)


def test_logits_that_are_not_finite(run, files, tmp_path):
    folder = shutil.copytree(files.folder, tmp_path / "model")
    tensors = load_file(files.folder / "model.safetensors")
    tensors["model.norm.weight"] = torch.full((64,), torch.nan)
    save_file(tensors, folder / "model.safetensors")
    run.refuses("not finite", "perplexity -c 32 -f", files.text, "-m", folder)
    status, _, err = run.attempt("generate -p a -m", folder)
    assert status == 1 and "not finite" in err


@pytest.mark.parametrize(
    ("encoding", "mark", "line_end"),
    [
        ("utf-8", "\ufeff", "\n"),
        ("utf-8", "", "\r\n"),
        ("utf-16-le", "\ufeff", "\r\n"),
        ("utf-16-be", "\ufeff", "\n"),
        ("utf-16-le", "", "\n"),
    ],
)
def test_a_text_file_in_another_form(encoding, mark, line_end, run, files, passes, tmp_path):
    text = mark + files.text.read_text("utf-8").replace("\n", line_end)
    (tmp_path / "text").write_bytes(text.encode(encoding))
    for command in ("generate -n 1", "perplexity -c 64"):
        for path in (files.text, tmp_path / "text"):
            run(command, "-m", files.gguf, "-f", path)
        assert passes[: len(passes) // 2] == passes[len(passes) // 2 :] != []
        passes.clear()


@pytest.mark.parametrize("command", ["generate", "perplexity"])
def test_a_file_that_is_no_text(command, run, files, tmp_path):
    words, path = (command, "-m", files.gguf, "-f"), tmp_path / "text"
    run.refuses(f"{path}: No such file", *words, path)
    run.refuses("Is a directory", *words, tmp_path)
    path.write_bytes("café au lait".encode("cp1252"))
    run.refuses("is not UTF-8 text (invalid continuation byte at byte 3)", *words, path)
    path.write_bytes(b"GGUF\3\0\0\0")
    run.refuses("it is binary", *words, path)


def test_a_warning_is_one_line(run, files):
    err = run("bench -p 1 -n 0 -r 1 --dtype f16 -m", files.gguf).err
    assert err.startswith("torchqkern: warning: many models overflow") and err.count("\n") == 1


def test_verbose_adds_the_traceback(run, files):
    status, _, err = run.attempt("bench -v -m", files.text)
    assert status == 1 and err.startswith("Traceback") and "not a GGUF file" in err


@pytest.mark.parametrize(
    ("package", "advice"),
    [("transformers", "pip install 'torchqkern[hf]'"), ("gguf", "pip install")],
)
def test_a_missing_package_says_what_to_install(package, advice, command, run, files, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    run.refuses(advice, command, "-m", files.gguf)


def test_layers_are_optimized_unless_that_is_turned_off(command, run, files, monkeypatch):
    calls, forward = [], LlamaDecoderLayer.forward
    monkeypatch.setattr(
        LlamaDecoderLayer, "forward", lambda *a, **k: calls.append(None) or forward(*a, **k)
    )
    run(command, "-m", files.gguf)
    assert not calls
    run(command, "-m", files.gguf, "--no-optimize")
    assert calls


def test_progress_bars_are_for_terminals(command, run, files, monkeypatch):
    assert "%|" not in run(command, "-m", files.folder).err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "%|" in run(command, "-m", files.gguf).err


def test_help_info_and_a_bad_header_do_not_wait_for_transformers(files):
    code = """if True:
        import contextlib, sys
        from torchqkern import cli
        for words in ["--help", "info", *(f"{name} --help" for name in cli._COMMANDS)]:
            with contextlib.suppress(SystemExit):
                cli.main(words.split())
        assert "gguf" not in sys.modules
        status = cli.main(["generate", "-p", "a", "-m", sys.argv[1]])
        assert not {"transformers", "torch._dynamo"} & set(sys.modules)
        sys.exit(status)
    """
    command = [sys.executable, "-c", code, files.text]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "not a GGUF" in done.stderr
    assert done.stdout.count("usage: ") == 1 + len(cli._COMMANDS)
