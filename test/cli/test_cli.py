"""The command line, tq.info(), and loading the library."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import threads

import torchqkern as tq
from torchqkern import cli
from torchqkern._backends import cpu
from torchqkern.cli import _check

PACKAGE = Path(tq.__file__).parent


def python(*args, cwd=PACKAGE.parent, **environment):
    command = [sys.executable, *args]
    env = os.environ | environment
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)


def test_info_names_the_instruction_set_in_use(isa, capsys):
    assert tq.info()["cpu"]["isa"] == isa
    assert cli.main(["info"]) == 0
    assert f"\n  isa: {isa}\n" in capsys.readouterr().out


def test_the_environment_chooses_the_instruction_set():
    done = python("-m", "torchqkern", "info", "--json", TORCHQKERN_ISA="Portable")
    assert json.loads(done.stdout)["cpu"]["isa"] == "portable"


@pytest.mark.parametrize("way", ["module", "script", "import"])
def test_a_bad_instruction_set_is_one_line_on_the_command_line_alone(way, tmp_path):
    (tmp_path / "torchqkern").write_text("from torchqkern.cli import main")  # as pip's begins
    (tmp_path / "other.py").write_text("import torchqkern")
    words = {"module": ["-m", "torchqkern"], "script": [tmp_path / "torchqkern"]}
    done = python(
        *words.get(way, [tmp_path / "other.py"]),
        "info",
        TORCHQKERN_ISA="sse9",
        PYTHONPATH=str(PACKAGE.parent),
    )
    *traceback, last = done.stderr.splitlines()
    start = "ValueError" if way == "import" else "torchqkern: error"
    assert done.returncode == 1 and bool(traceback) == (way == "import")
    assert last.startswith(f"{start}: TORCHQKERN_ISA must be an instruction set that this CPU runs")


def test_import_picks_the_best_instruction_set_and_needs_torch_alone():
    code = "import sys, torchqkern as tq; print(tq.info()['cpu']['isa'], *sys.modules)"
    isa, *modules = python("-c", code, TORCHQKERN_ISA="").stdout.split()
    assert isa == cpu.cpu_isas()[-1]
    assert not {"transformers", "gguf", "torch._dynamo"} & set(modules)


@pytest.mark.parametrize(("content", "message"), [(None, "is not built"), (b"?", "does not load")])
def test_a_missing_or_broken_library_says_how_to_build(content, message, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "torchqkern", ignore=shutil.ignore_patterns("*.so"))
    if content:
        (tmp_path / "torchqkern/_backends/_C.abi3.so").write_bytes(content)
    last_line = python("-c", "import torchqkern", cwd=tmp_path).stderr.splitlines()[-1]
    assert re.match(f"ImportError: .*{message}.*pip install", last_line)


def test_check_passes(device, capsys):
    status = cli.main(["check", "--device", device.type])
    out = capsys.readouterr().out
    assert status == 0, out
    for backend in cpu.cpu_isas() if device.type == "cpu" else ["cuda"]:
        assert re.search(rf"^{backend} +linear +ok", out, re.MULTILINE)


@pytest.mark.parametrize("fault", [lambda y: y * 1.001, lambda y: y * torch.nan, lambda y: y[9]])
def test_check_fails_on_a_wrong_kernel(fault, capsys, monkeypatch):
    monkeypatch.setattr(_check.weights, "linear", lambda *a, **kw: fault(tq.linear(*a, **kw)))
    monkeypatch.setattr(_check, "GGML", ("q4_k",))
    monkeypatch.setattr(_check, "FPX", ())
    assert cli.main(["check"]) == 1
    assert re.search(r"linear +FAILED.*\n +q4_k", capsys.readouterr().out)


def test_check_gives_a_gpus_references_one_thread(monkeypatch):
    monkeypatch.setattr(_check, "_run_checks", lambda *_: [torch.get_num_threads()])
    with threads(3):
        assert list(_check.run(torch.device("mps"))) == [1] and torch.get_num_threads() == 3


@pytest.mark.parametrize(
    ("name", "message"), [("tpu", "must be cpu, mps, cuda or"), ("cuda:99", "cuda:99 is not there")]
)
def test_check_refuses_a_device_that_is_not_there(name, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--device", name])
    assert message in capsys.readouterr().err
