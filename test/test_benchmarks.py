"""The benchmark drivers run, and refuse wrong results. Nothing here depends on a time."""

import importlib
import json
import os
from functools import partial

import pytest
import torch

import torchqkern as tq
from benchmarks import summary, timing

pytest.importorskip("gguf")

TINY_LINEAR = "--formats q4_k fp6 --shapes 64x256 --tokens 1 5"


def run(driver, arguments, tmp_path, timed=True):
    path = tmp_path / "rows.json"
    main = importlib.import_module(f"benchmarks.{driver}").main
    main([*arguments.split(), *["--seconds", "0"] * timed, "--json", str(path)])
    return json.loads(path.read_text())["rows"]


def test_a_race_alternates_and_rotates(monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-12)
    log = []
    contenders = {name: [partial(log.append, f"{name}{i}") for i in range(3)] for name in "ab"}
    assert list(timing.race(contenders, 0)) == ["a", "b"]
    assert " ".join(log) == "a0 b0 a1 b1 a2 b2 a0 b0 a1 b1"


def test_linear_reports_every_case_and_peer(tmp_path, capsys):
    rows = run("linear", f"{TINY_LINEAR} --torch fp32 bf16 int4", tmp_path)
    cases = [(row["format"], row["M"]) for row in rows]
    assert cases == [("q4_k", 1), ("q4_k", 5), ("fp6_e3m2", 1), ("fp6_e3m2", 5)]
    for row in rows:
        times = {name: entry["ms"] for name, entry in row["contenders"].items()}
        ours = times.pop("ours")
        assert list(times) == ["fp32", "bf16", "int4"]
        assert row["vs fastest"] == pytest.approx(min(times.values()) / ours)
    assert capsys.readouterr().out.count("\n|") == 2 + len(rows)


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_result_is_not_timed(factor, tmp_path, monkeypatch):
    linear = tq.linear
    monkeypatch.setattr(tq, "linear", lambda *args, **kwargs: factor * linear(*args, **kwargs))
    with pytest.raises(SystemExit, match="ours is wrong"):
        run("linear", TINY_LINEAR, tmp_path)


def test_a_missing_peer_library_is_an_error(tmp_path):
    with pytest.raises(SystemExit, match="--ggml needs libggml-cpu"):
        run("linear", f"{TINY_LINEAR} --ggml {tmp_path}", tmp_path)


def test_recurrent_runs_both_kinds_of_layer(tmp_path, monkeypatch):
    from benchmarks import recurrent

    monkeypatch.setitem(recurrent.SHARED, "hidden_size", 64)
    rows = run("recurrent", "--tokens 1", tmp_path)
    assert [row["model"] for row in rows] == list(recurrent.LAYERS)


def test_overhead_covers_both_dtypes(tmp_path):
    rows = run("overhead", "--formats q4_0", tmp_path)
    assert [row["dtype"] for row in rows] == ["float32", "bfloat16"]


def test_quantize_reports_the_error(tmp_path):
    (row,) = run("quantize", "--formats q4_k --rows 2", tmp_path)
    assert row["normal"] == pytest.approx(0.070, abs=0.002)


@pytest.fixture
def small_experts(monkeypatch):
    moe = importlib.import_module("benchmarks.moe")
    monkeypatch.setitem(moe.MODELS, "qwen3", moe.Experts(256, 512, 4, 2))


@pytest.mark.usefixtures("small_experts")
def test_moe_covers_both_projections_and_can_be_summarized(tmp_path, capsys):
    rows = run("moe", "--formats q4_k --models qwen3 --tokens 1 9", tmp_path)
    cases = [(row["projection"], row["tokens"]) for row in rows]
    assert cases == [("up", 1), ("up", 9), ("down", 1), ("down", 9)]

    for row, share in zip(rows, (0.9, 0.1, 0.8, 0.1), strict=True):
        row["of read"] = share
    (tmp_path / "edited.json").write_text(json.dumps({"rows": rows}))
    summary.main([str(tmp_path / "edited.json"), "--columns", "of read@1", "of read@9"])
    assert capsys.readouterr().out.endswith("| `q4_k` | 80%-90% | 10% |\n")


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
@pytest.mark.usefixtures("small_experts")
def test_moe_times_a_whole_layer(tmp_path):
    rows = run("moe", "--formats q4_k --models qwen3 --tokens 1 9 --projections ffn", tmp_path)
    assert [(row["projection"], row["tokens"]) for row in rows] == [("ffn", 1), ("ffn", 9)]


def test_moe_scaling_covers_each_length(tmp_path):
    assert [row["tokens"] for row in run("moe_scaling", "--tokens 3 70", tmp_path)] == [3, 70]


@pytest.fixture
def short_attention(monkeypatch):
    lengths = importlib.import_module("benchmarks.attention_case").LENGTHS
    monkeypatch.setitem(lengths, "prefill", 20)
    monkeypatch.setitem(lengths, "decode", 40)


@pytest.mark.usefixtures("short_attention")
def test_attention_races_both_phases_against_torch(tmp_path):
    rows = run("attention", "--models gemma2-9b --formats q8_0", tmp_path)
    assert [row["phase"] for row in rows] == ["prefill", "decode"]
    assert all(list(row["contenders"]) == ["ours", "eager", "sdpa"] for row in rows)


@pytest.mark.usefixtures("short_attention")
def test_attention_formats_are_measured_against_bf16(tmp_path):
    (row,) = run("attention_formats", "--phases decode --head-dims 96", tmp_path)
    assert row["bf16"] == 1 and {"f32", "q8_0", "iq4_nl"} < row.keys()


def test_kv_formats_measures_each_rotation_that_applies(tmp_path):
    tiny_models = pytest.importorskip("tiny_models")
    tiny_models.tiny_model().save_pretrained(tmp_path)
    tiny_models.byte_tokenizer().save_pretrained(tmp_path)
    arguments = f"--model {tmp_path} --formats f32 q4_0 q8_0/f16 --tokens 24"
    exact, coarse, mixed = run("kv_formats", arguments, tmp_path, timed=False)
    assert exact == {"key": "f32", "value": "f32", "bytes/token": 2 * 2 * 32 * 4, "KL": 0}
    assert coarse["bytes/token"] == 2 * 2 * 18
    assert 0 < mixed["KL"] < min(coarse[column] for column in ("KL", "keys", "values", "both"))
    assert "keys" in mixed and "values" not in mixed


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
def test_attention_holds_a_small_part_of_its_logits(tmp_path):
    (row,) = run("attention_memory", "--lengths 4096", tmp_path, timed=False)
    assert max(row["f32 prefill"], row["q8_0 prefill"]) < row["all logits"] / 2


def test_format_quality_ranks_a_fine_format_over_a_coarse_one(tmp_path):
    tiny_models = pytest.importorskip("tiny_models")
    tiny_models.tiny_model().save_pretrained(tmp_path)
    tiny_models.byte_tokenizer().save_pretrained(tmp_path)
    arguments = f"--model {tmp_path} --formats q8_0 fp4 --tokens 24"
    fine, coarse = run("format_quality", arguments, tmp_path, timed=False)
    assert 0 < 10 * fine["KL"] < coarse["KL"] and fine["MB"] > coarse["MB"]
