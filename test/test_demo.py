"""examples/demo.py, on the real model."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from hub import skip_if_unreachable

transformers = pytest.importorskip("transformers")

DEMO = str(Path(__file__).parent.parent / "examples" / "demo.py")


def run_demo(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [DEMO, *arguments])
    runpy.run_path(DEMO, run_name="__main__")


@pytest.mark.download
def test_the_quantized_model_answers_in_two_fifths_of_the_memory(monkeypatch, capsys):
    from torchqkern.hf.decoder.shortcut import Shortcut

    with skip_if_unreachable():
        transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    steps, step = [], Shortcut.__call__
    monkeypatch.setattr(Shortcut, "__call__", lambda *a: steps.append(1) or step(*a))
    run_demo(monkeypatch, "--tokens", "8")
    assert len(steps) == 6 * (not torch.cuda.is_available())  # from the third token on
    output = capsys.readouterr().out
    assert "Paris" in output.partition("[q4_k_m]")[2] and "30 of 30 layers fused" in output
    before, after = map(float, re.findall(r"([\d.]+) MB of weights +[\d.]+ tokens/s", output))
    assert before == 269.0
    assert 80 < after < before * 0.4


def test_a_wrong_format_stops_before_the_download(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="format must be one of"):
        run_demo(monkeypatch, "--format", "q9", "--model", str(tmp_path))
