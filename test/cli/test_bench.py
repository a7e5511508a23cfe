"""bench and bench compare."""

import io
import itertools
import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from expecttest import assert_expected_inline

from torchqkern.cli import _sequences, bench
from torchqkern.hf._batching.steps import Steps


def shapes(passes):
    return [(held, len(ids), rows) for held, ids, rows in passes]


def test_it_runs_what_llama_bench_runs(run, files, passes):
    run("bench -p 10 -n 3 -ub 6 -r 2 -m", files.gguf)
    prompt, decode = [(0, 6, 1), (6, 4, 1)], [(0, 1, 1), (1, 1, 1), (2, 1, 1)]
    assert shapes(passes) == prompt * 3 + decode[:1] + decode * 2
    assert len({token for _, ids, _ in passes for token in ids}) > 20


def test_each_repetition_starts_at_the_depth(run, files, passes):
    out = run("bench -p 0 -n 0 -pg 4,1 -d 7 -r 2 --no-warmup -m", files.gguf).out
    assert shapes(passes) == [(0, 7, 1)] + [(7, 4, 1), (11, 1, 1)] * 2
    assert "| pp4+tg1 @ d7 |" in out


def test_rates_are_tokens_over_the_time_of_each_repetition(run, files, monkeypatch):
    clock = itertools.accumulate([0, 9, 0, 9, 0, 2, 0, 4])  # warm-up, depth, two repetitions
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    (row,) = json.loads(run("bench -p 8 -n 0 -r 2 -o json -m", files.gguf).out)
    assert (row["samples_ts"], row["avg_ts"], row["stddev_ts"]) == (
        [4, 2],
        3,
        pytest.approx(2**0.5),
    )
    assert row["model_n_params"] == sum(p.numel() for p in files.model.parameters())
    assert (row["format"], row["type_k"]) == ("q8_0", "bf16")


def test_every_combination_is_run_with_its_settings(run, files, monkeypatch):
    used, samples, threads = [], bench._samples, torch.get_num_threads()

    def watching(engine, *args):
        format = getattr(engine.model.model.layers[0].mlp.up_proj.weight, "format", "f32")
        used.append((format, engine.cache.key_format, torch.get_num_threads()))
        return samples(engine, *args)

    monkeypatch.setattr(bench, "_samples", watching)
    options = "--format none,Q4_0 --format fp6 --dtype float32 -ctk f16,q8_0 -t 1-2 -p 2 -n 0 -r 1"
    rows = json.loads(run("bench -o json", options, "-m", files.folder).out)
    assert used == list(itertools.product(["f32", "q4_0", "fp6_e3m2"], ["f16", "q8_0"], [1, 2]))
    assert used == [(row["format"], row["type_k"], row["n_threads"]) for row in rows]
    assert torch.get_num_threads() == threads


def test_the_table_has_a_column_for_what_varies(run, files):
    lines = run("bench -p 2-8*2,3-7+4 -n 0 -ctv q8_0,q4_0 -r 1 -m", files.gguf).out.splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert cells[0] == ["model", "format", "type_v", "threads", "size", "params", "test", "t/s"]
    assert [row[6] for row in cells[2:-2]] == ["pp2", "pp4", "pp8", "pp3", "pp7"] * 2
    assert "dtype bf16, type_k bf16" in lines[-1]


def test_an_error_loses_nothing_that_was_measured(run, files):
    status, out, err = run.attempt("bench -p 2 -n 0 -r 1 -o json --format none,fp6 -m", files.gguf)
    assert (status, len(json.loads(out))) == (1, 1) and "quantized already" in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-p 0 -n 0", "nothing to time"),
        ("-t 1,0", "-t/--threads: must be a whole number from 1"),
        ("-p 8,", "got ''"),
        ("-p 8-4", "a range must rise"),
        ("-p 1-8*1", "a range must rise"),
        ("-p 1-999 -d 1-999 -t 1-999", "at most 100,000"),
        ("-pg 8", "two counts"),
        ("-r 0", "--repetitions"),
        ("-o csv", "'md', 'json'"),
        ("--format q4_0", "quantized already"),
        ("compare a.json b.json", "unrecognized arguments"),
    ],
)
def test_bad_options(options, cause, run, files):
    run.refuses(cause, "bench -m", files.gguf, options)


def report(path, *rows, encoding="utf-8"):
    usual = {"model_filename": f"{path.stem}/m.gguf", "n_threads": 2, "n_prompt": 0, "n_gen": 0}
    rows = [usual | {"stddev_ts": 0.5} | row for row in rows]
    path.write_text(json.dumps(rows), encoding=encoding)
    return path


def test_compare_pairs_the_same_tests(run, tmp_path):
    theirs = report(  # as llama-bench writes it, through PowerShell
        tmp_path / "a.json",
        {"n_gen": 128, "avg_ts": 40, "type_k": "f16"},
        {"n_prompt": 512, "avg_ts": 100, "type_k": "f16", "n_threads": 1},
        {"n_prompt": 512, "avg_ts": 200, "type_k": "f16"},
        encoding="utf-16",
    )
    ours = {"type_k": "bf16", "dtype": "bf16"}
    ours = report(
        tmp_path / "b.json",
        {"n_prompt": 512, "avg_ts": 300, **ours},
        {"n_gen": 128, "avg_ts": 38, **ours},
        {"n_gen": 128, "n_depth": 9, "avg_ts": 30, **ours},
    )
    assert_expected_inline(
        run("bench compare", theirs, ours).out.partition("\n\n")[0],
        """\
| model  | type_k     | threads | test       |         A t/s |         B t/s | speed-up |
| ------ | ---------- | ------: | ---------- | ------------: | ------------: | -------: |
| m.gguf | f16 / bf16 |       2 | tg128      |  40.00 ± 0.50 |  38.00 ± 0.50 |    0.95x |
| m.gguf | f16        |       1 | pp512      | 100.00 ± 0.50 |               |          |
| m.gguf | f16 / bf16 |       2 | pp512      | 200.00 ± 0.50 | 300.00 ± 0.50 |    1.50x |
| m.gguf | bf16       |       2 | tg128 @ d9 |               |  30.00 ± 0.50 |          |""",
    )


def test_compare_pairs_one_row_with_each_of_several(run, tmp_path):
    a = report(tmp_path / "a.json", {"n_gen": 1, "avg_ts": 1, "format": "bf16"})
    rows = [{"n_gen": 1, "avg_ts": bits, "format": f"q{bits}_0"} for bits in (4, 8)]
    out = run("bench compare", a, report(tmp_path / "b.json", *rows)).out
    assert re.findall(r"(bf16 / q\d).* (\d).00x", out) == [("bf16 / q4", "4"), ("bf16 / q8", "8")]


def test_compare_takes_whole_numbers_with_a_point_and_an_ascii_locale(run, tmp_path, monkeypatch):
    a = report(tmp_path / "a.json", {"n_gen": 8, "avg_ts": 1})
    b = report(tmp_path / "b.json", {"n_gen": 8.0, "avg_ts": 2, "n_threads": 2.0})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    run("bench compare", a, b)
    assert b" 2 | tg8  | 1.00 ? 0.50 | 2.00 ? 0.50 |    2.00x |" in sys.stdout.buffer.getvalue()


def test_compare_reads_what_bench_writes(run, files, tmp_path):
    path = tmp_path / "a.json"
    path.write_text(run("bench -p 2 -n 1 -ub 1,2 -r 1 -o json -m", files.gguf).out)
    assert run("bench compare", path, path).out.count("1.00x") == 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("| model | t/s |", "it is not JSON"),
        ("[]", "a list of tests"),
        ('{"rows": []}', "a list of tests"),
        ('[{"n_prompt": 1}]', "the n_gen of test 1 is None"),
        ('[{"n_prompt": 1, "n_gen": 0, "avg_ts": 0}]', "the avg_ts of test 1 is 0"),
        ('[{"n_prompt": 1, "n_gen": 0, "avg_ts": NaN}]', "the avg_ts of test 1 is nan"),
        ('[{"n_prompt": 1, "n_gen": 0, "avg_ts": 1, "stddev_ts": 0}]', "no test in common"),
    ],
)
def test_compare_refuses_other_files(content, cause, run, tmp_path):
    (tmp_path / "b.json").write_text(content)
    good = report(tmp_path / "a.json", {"n_gen": 1, "avg_ts": 1})
    run.refuses(cause, "bench compare", good, tmp_path / "b.json")


def test_parallel_sequences_share_each_pass(run, files, monkeypatch):
    seen, call = [], Steps.__call__

    def watching(steps, ids, parts):
        logits = call(steps, ids, parts)
        seen.append(([(int(p.request_id), p.past, p.tokens) for p in parts], len(logits)))
        return logits

    monkeypatch.setattr(Steps, "__call__", watching)
    monkeypatch.setattr(_sequences, "time", SimpleNamespace(perf_counter=lambda: len(seen)))
    words = "bench -npl 3 -p 0 -n 0 -pg 4,2 -d 1 -ub 7 -r 1 --no-warmup"
    (row,) = json.loads(run(words, "-o json -m", files.gguf).out)
    assert seen == [
        ([(0, 0, 1), (1, 0, 1), (2, 0, 1)], 3),
        ([(0, 1, 4), (1, 1, 3)], 1),
        ([(1, 4, 1), (2, 1, 4)], 2),
        ([(0, 5, 1), (1, 5, 1), (2, 5, 1)], 3),
        ([(0, 6, 1), (1, 6, 1), (2, 6, 1)], 3),
    ]
    assert (row["n_parallel"], row["avg_ts"]) == (3, 3 * (4 + 2) / 4)
    assert "pp4+tg2 @ d1 x 3" in run(words, "-m", files.gguf).out
