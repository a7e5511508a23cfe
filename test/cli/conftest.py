"""Fixtures for the command line: a runner, and one small model in each form that it takes."""

from typing import NamedTuple

import pytest
import torch
from gguf_files import small_model, write_model
from transformers import LlamaForCausalLM

from torchqkern import cli
from torchqkern.cli import _devices
from torchqkern.hf import load_gguf_tokenizer

TEXT = "".join(f"hello, line {n} of the café's text\n" for n in range(6))


class Done(NamedTuple):
    status: int
    out: str
    err: str


class Runner:
    """Takes words: strings, which it splits, and paths and lists, which it does not."""

    def __init__(self, capsys):
        self.capsys = capsys

    def attempt(self, *words):
        argv = []
        for word in words:
            argv += word.split() if type(word) is str else word if type(word) is list else [word]
        self.capsys.readouterr()
        try:
            status = cli.main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        return Done(status, *self.capsys.readouterr())

    def __call__(self, *words):
        done = self.attempt(*words)
        assert done.status == 0, done.err
        return done

    def refuses(self, cause, *words):
        status, out, err = self.attempt(*words)
        assert status in (1, 2) and out == ""
        assert err.startswith("torchqkern") and err.count("\n") == 1 and cause in err, err


@pytest.fixture(autouse=True)
def hidden_gpus(request, monkeypatch):
    """Unless a test takes a device, the default is the CPU on any machine, in a new process too."""
    if "device" not in request.fixturenames:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(_devices, "default", lambda: _devices.CPU)


@pytest.fixture
def run(capsys):
    return Runner(capsys)


class Files(NamedTuple):
    model: torch.nn.Module  # in FP32, with the values that `gguf` holds
    tokenizer: object
    gguf: object
    folder: object
    text: object


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    torch.manual_seed(0)
    root, model = tmp_path_factory.mktemp("cli"), small_model()
    tokenizer = load_gguf_tokenizer(write_model(root / "small.gguf", model))
    model.save_pretrained(root / "float")
    tokenizer.save_pretrained(root / "float")
    (root / "text.txt").write_bytes(TEXT.encode())
    return Files(model, tokenizer, root / "small.gguf", root / "float", root / "text.txt")


@pytest.fixture
def passes(monkeypatch):
    """Of each forward pass: how many tokens were cached, the new ones, the rows of logits."""
    seen, forward = [], LlamaForCausalLM.forward

    def watching(model, ids, cache, **options):
        held = cache.get_seq_length()
        output = forward(model, ids, cache=cache, **options)
        seen.append((held, ids[0].tolist(), output.logits.shape[1]))
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", watching)
    return seen
