"""-hf, -t, -b and a file's sampler settings. The hub is a stand-in."""

import json
import os

import huggingface_hub
import pytest
from gguf_files import metadata_of, small_model, write_model

from torchqkern.cli import _hub, _sampling

NAMES = ["README.md", "a-mmproj-F16.gguf", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf"]
NAMES += ["m-IQ4_XS.gguf", "m.Q8_0.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
NAMES += ["Q6_K/m-Q6_K-00001-of-00002.gguf"]


@pytest.mark.parametrize(
    ("names", "quant", "expected"),
    [
        (NAMES, "", "m-Q4_K_M.gguf"),
        (NAMES[5:], "", "m.Q8_0.gguf"),
        (NAMES[:4], "", "m-BF16.gguf"),
        (NAMES, "f16", "m-F16.gguf"),
        (NAMES, "Q6_K", NAMES[-1]),
    ],
)
def test_which_file_a_quant_means(names, quant, expected, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: names)
    assert _hub.choose_file("a/b", quant) == expected


def test_a_repository_and_a_quant(run, files, monkeypatch, tmp_path):
    listings, hub = {"a/b": NAMES, "a/float": NAMES[:2]}, {("a/b", "m.Q8_0.gguf"): str(files.gguf)}
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listings.__getitem__)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names, **_: hub[names])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    command = "generate --temp 0 -p hello -n 3"
    expected = run(command, "-m", files.gguf).out
    assert run(command, "-hf a/b:q8_0").out == expected
    assert run(command, "-hf a/b:F16 -hff m.Q8_0.gguf").out == expected
    run.refuses("has no Q4_K file; it has Q6_K/", command, "-hf a/b:Q4_K")
    run.refuses("has no GGUF model", command, "-hf a/float")

    listings.clear()  # the hub is out of reach
    run.refuses("cannot list the files of a/b", command, "-hf a/b:q8_0")
    cached, commit = tmp_path / "models--a--b", "0" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/m.Q8_0.gguf": ""}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    assert run(command, "-hf a/b:q8_0").out == expected


def test_a_batch_limits_a_pass(run, files, passes):
    run("generate -no-cnv -p abcdef -n 1 -b 4 -m", files.gguf)
    assert [len(ids) for _, ids, _ in passes] == [4, 3]


def test_bench_takes_every_cpu_and_lists_of_batches(run, files, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5}, raising=False)
    rows = json.loads(run("bench -p 2 -n 0 -r 1 -o json -t -1 -b 1,999 -m", files.gguf).out)
    assert [(row["n_threads"], row["n_ubatch"]) for row in rows] == [(3, 1), (3, 512)]


@pytest.mark.parametrize(
    ("keys", "options", "expected"),
    [
        ({}, "", (0.8, 40, 0.95, 64)),
        ({"temp": 0.6, "top_k": 20, "penalty_last_n": 8}, "", (0.6, 20, 0.95, 8)),
        ({"temp": 0.6, "top_k": 20, "top_p": 0.5}, "--temp 0.8 --top-k 0", (0.8, 0, 0.5, 64)),
        ({"temp": 0.0}, "", (0, 40, 0.95, 64)),
    ],
)
def test_a_files_samplers_yield_to_options(keys, options, expected, run, tmp_path, monkeypatch):
    seen, keys = [], {f"general.sampling.{key}": value for key, value in keys.items()}
    monkeypatch.setattr(_sampling.Sampler, "__call__", lambda self, *_: seen.append(self.args) or 5)
    model = small_model()
    path = write_model(tmp_path / "m.gguf", model, metadata=metadata_of(model) | keys)
    run("generate -p a -n 1 -m", path, options)
    assert (seen[0].temp, seen[0].top_k, seen[0].top_p, seen[0].repeat_last_n) == expected
