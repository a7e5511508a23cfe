"""The emulator's list of launches, on which the tests of a decode step's cost rely."""

import pytest
import torch
from simt.launches import Launch

ops = torch.ops.torchqkern


@pytest.mark.parametrize(("card", "kind"), [("H100", "early"), ("A100", "kernel")])
def test_copies_and_torchs_own_kernels_count(emulator, card, kind):
    emulator.use(card)
    x, data = torch.randn(64, 4), torch.zeros(1, 18, dtype=torch.uint8)
    with emulator.launches() as launches:
        ops.hadamard(x.T, 64)[1:].contiguous().float().view(-1).neg()
        ops.pack(data, "q4_0", 32)
    assert launches == [
        Launch("aten::clone", "torch"),
        Launch("hadamard", kind),
        Launch("aten::neg", "torch"),
        Launch("pack", "memset"),
        *[Launch("pack", "kernel")] * 2,
    ]


def test_a_read_before_the_wait_is_a_fault(emulator):
    x = torch.randn(1, 8)
    emulator.hadamard(x, 8)
    (wait,) = emulator.sites()
    emulator.use("H100", removed_site=wait)
    with emulator.launches(), pytest.raises(RuntimeError, match="touched before the earlier"):
        ops.hadamard(x, 8)
