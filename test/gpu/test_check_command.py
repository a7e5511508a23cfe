"""`check --device cuda` passes on the CUDA kernels, where they round as no other device's do."""

from types import SimpleNamespace

import pytest
import torch

from torchqkern.cli import _check
from torchqkern.cli._check import attention, measures, weights

CPU = torch.device("cpu")
NAMES = ("linear's gradient", "moe_ffn", "fused_linear", "decode", "attention by head size")


@pytest.mark.parametrize("name", NAMES)
def test_a_check_passes_under_emulation(emulator, name, monkeypatch):
    gpu = SimpleNamespace(type="cuda")
    monkeypatch.setattr(weights, "product_bound", lambda *a: measures.product_bound(*a[:2], gpu))
    monkeypatch.setattr(attention, "_rounds", lambda dtype, _: dtype != torch.float32)
    ((check, formats),) = (entry[1:] for entry in _check._checks(CPU) if entry[0] == name)
    with emulator.running():
        chosen = {"f16", "q4_0", "q4_k"} & set(formats)
        cases = [case for format in sorted(chosen) for case in check(format, CPU)]
    assert cases and all(error <= bound for _, error, bound in cases), cases
