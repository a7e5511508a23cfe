"""The benchmark driver runs, and refuses a wrong result. Nothing here depends on a time."""

import json

import pytest
import torch
from metal_backend import ON_A_MAC

from benchmarks import mps_kernels
from torchqkern._backends import mps


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    """Off a Mac, the CPU's kernels stand in."""
    sizes = {"LAYERS": [(32, 64)], "EXPERTS": (4, 16, 64, 2), "HEADS": (2, 1, 32), "ROUNDS": 2}
    for name, value in (sizes | {"PROMPT": 9, "CONTEXT": 40, "ROTATED_BYTES": 1}).items():
        monkeypatch.setattr(mps_kernels, name, value)
    if not ON_A_MAC:
        monkeypatch.setattr(mps_kernels, "DEVICE", "cpu")
        monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
        monkeypatch.setattr(mps, "why_unavailable", lambda: None)
        monkeypatch.setattr(mps, "machine", dict)


def test_every_case_is_reported(tmp_path):
    path = tmp_path / "rows.json"
    mps_kernels.main(["--formats", "fp6", "--tokens", "1", "9", "--json", str(path)])
    names = [row["case"].split()[0] for row in json.loads(path.read_text())["rows"]]
    assert names == ["linear"] * 2 + ["moe_matmul"] * 2 + ["attention"] * 6


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(mps_kernels.tq, "linear", lambda x, w: 2 * x @ w.dequantize(x.dtype).T)
    with pytest.raises(SystemExit, match="is wrong"):
        mps_kernels.main(["--ops", "linear", "--formats", "fp6"])
