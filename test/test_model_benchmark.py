"""The benchmark of whole models, and its files. Nothing here depends on a time."""

import contextlib
import io
import json
import math
import os
import sys
from dataclasses import replace

import gguf
import pytest
import torch

from benchmarks import cpu_models, cuda_models, first_use, gguf_model, programs, random_models
from torchqkern import cli
from torchqkern.hf import load_gguf
from torchqkern.nn._convert import formats_of

needs_proc = pytest.mark.skipif(
    not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc"
)


def tiny(shape):
    sizes = {"layers": 2, "hidden": 256, "intermediate": 256, "heads": 4, "kv_heads": 2}
    return replace(shape, **sizes, head_dim=64, vocabulary=96, experts=min(shape.experts, 9))


@pytest.fixture(autouse=True)
def _few_blocks(monkeypatch):
    monkeypatch.setattr(random_models, "_POOL_BLOCKS", 256)


@pytest.mark.parametrize(
    ("name", "parameters", "gigabytes"),
    [  # as the published models have, and as llama-quantize makes of them
        ("llama-8b", 8_030_261_248, 4.91),
        ("gemma2-9b", 9_241_705_984, 5.76),
        ("qwen3-1.7b", 1_720_574_976, 1.10),
        ("qwen3-0.6b", 596_049_920, 0.39),
    ],
)
def test_the_shapes_and_the_mix_are_the_real_ones(name, parameters, gigabytes):
    tensors = random_models.tensors(random_models.SHAPES[name])
    nbytes = sum(math.prod(gguf.quant_shape_to_byte_shape(t.shape, t.type)) for t in tensors)
    assert sum(math.prod(t.shape) for t in tensors) == parameters
    assert nbytes / 1e9 == pytest.approx(gigabytes, abs=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", random_models.SHAPES)
@torch.no_grad()
def test_a_file_loads_and_gives_moderate_logits(name, tmp_path):
    random_models.write(tiny(random_models.SHAPES[name]), tmp_path / "model.gguf")
    model = load_gguf(tmp_path / "model.gguf")
    assert set(formats_of(model)) == {"q4_k", "q6_k"} and not model.generation_config.eos_token_id
    assert 0.5 < model(torch.arange(9)[None]).logits.float().std() < 2


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """Runs the driver with our programs in this process, and a stand-in for llama-bench."""
    started = []

    def output(*words):
        words = list(map(str, words))
        started.append(words[2] if words[1] == "-m" else "llama-bench")
        if words[1] != "-m":
            assert " ".join(words[1:7]) == "-fa 1 -dev none -ngl 0"
            tests = [(5, 0, [1e9]), (9, 0, [1e9]), (0, 3, [len(started) * 1e-6])]
            keys = "n_prompt", "n_gen", "samples_ts"
            return json.dumps([dict(zip(keys, test, strict=True)) for test in tests])
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert not (cli if words[2] == "torchqkern" else first_use).main(words[3:])
        return out.getvalue()

    def drive(*words):
        options = "--models llama-8b --device cpu --prompts 5 9 --n-gen 3 --repetitions 1 --json"
        cuda_models.main([*options.split(), str(tmp_path / "rows.json"), *words])
        rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
        return {row["what"]: row for row in rows}, started

    monkeypatch.setattr(programs, "output", output)
    monkeypatch.setitem(cuda_models.SHAPES, "llama-8b", tiny(cuda_models.SHAPES["llama-8b"]))
    return drive


@needs_proc
def test_contenders_take_turns_and_each_figure_meets_its_target_or_not(drive):
    rows, started = drive("--rounds", "2", "--llama-bench", sys.executable)
    assert started == ["benchmarks.first_use", "torchqkern", "llama-bench"] * 2
    assert {what: row["target"] for what, row in rows.items()} == {
        "bench, tg3": ">= 1.5",
        "generate, tg3": ">= 1",
        "bench, pp5": ">= 2",
        "bench, pp9": ">= 2",
        "first token, s": "<= 2",
        "first graph, s": "<= 2",
        "peak over file and cache": "<= 1.15",
    }
    assert [row["met"] for row in rows.values()][:4] == ["yes", "yes", "NO", "NO"]
    decode = rows["generate, tg3"]
    assert decode["figure"] == pytest.approx(sum(decode["samples"]) / 2 / 4.5e-6)


@needs_proc
def test_without_llama_bench_no_speed_has_a_verdict(drive):
    rows, _ = drive("--rounds", "1")
    assert all(("met" in row) != ("tokens/s" in row) for row in rows.values())


@needs_proc
def test_wrong_logits_give_no_figure(drive, monkeypatch):
    def load(*args, optimize=True, **options):
        model = load_gguf(*args, optimize=optimize, **options)
        model.model.norm.weight.data *= 1.3 if optimize else 1
        return model

    monkeypatch.setattr(first_use, "load_gguf", load)
    with pytest.raises(SystemExit, match="generate is wrong"):
        drive()


def test_on_the_cpu_a_peer_counts_with_its_fastest_mode(tmp_path, monkeypatch):
    started = []
    rates = {"-fa 1": 8.0, "-fa 0": 9.0, "-rtr 1 -fa 1": 5.0, "-rtr 0 -fa 1": 7.0}

    def output(*words):
        words = list(map(str, words))
        if words[1] == "-m":
            with contextlib.redirect_stdout(io.StringIO()) as out:
                assert not cli.main(words[3:])
            return out.getvalue()
        mode = " ".join(words[1 : words.index("-m")])
        started.append(f"{mode}: {' '.join(words[words.index('json') + 1 :])}")
        cold = [0.5] * (int(words[words.index("-r") + 1]) - 1)
        return json.dumps([{"samples_ts": [*cold, rates.get(mode, 1.0)]}])

    monkeypatch.setattr(programs, "output", output)
    monkeypatch.setitem(cpu_models.SHAPES, "llama-8b", tiny(cpu_models.SHAPES["llama-8b"]))
    options = "llama-8b --n-prompt 5 --n-gen 3 --depths 0 7 --rounds 2 --repetitions 1 --json"
    peers = "--llama-bench", sys.executable, "--ik-bench", sys.executable
    cpu_models.main([*options.split(), str(tmp_path / "rows.json"), *peers])
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    tests = [(row["phase"], row["depth"]) for row in rows]
    assert tests == [("prompt", 0), ("decode", 0), ("decode", 7)]
    for row in rows:
        assert (row["vs ggml"], row["vs ik"]) == (row["tokens/s"] / 9, row["tokens/s"] / 7)
    assert started[5:8] == [f"{mode}: -p 5 -n 0" for mode in ("-fa 1", "-fa 0", "-rtr 0 -fa 1")]
    assert started[-4:-2] == ["-fa 0: -p 0 -n 3 -d 7", "-rtr 1 -fa 1: -p 0 -n 0 -gp 7,3"]


@needs_proc
def test_each_way_to_run_a_file_is_a_ratio_to_benchs(tmp_path):
    random_models.write(tiny(random_models.SHAPES["llama-8b"]), file := tmp_path / "model.gguf")
    options = "--prompt-tokens 5 --decode-tokens 3 --seconds 0 --json"
    gguf_model.main([str(file), *options.split(), str(tmp_path / "rows.json")])
    rows = {row["runner"]: row for row in json.loads((tmp_path / "rows.json").read_text())["rows"]}
    assert len(rows) == 6
    for row in rows.values():
        expected = row["decode tokens/s"] / rows["bench"]["decode tokens/s"]
        assert row["decode ratio"] == pytest.approx(expected)
