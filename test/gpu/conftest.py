"""The CUDA kernels behind one interface, emulated or on a real GPU."""

import pytest
import torch
from simt import emulator as simt
from support import DEVICES
from torch.utils._pytree import tree_map_only

from torchqkern._backends import cuda

FEW_FORMATS = ["q4_1", "fp6_e3m2", "q4_k", "q4_0", "q8_0", "f32", "bf16"]


class RealGpu(simt.Gpu):
    def __init__(self):
        super().__init__(cuda.LIBRARY_PATH)

    def move(self, tensor):
        return tensor.cuda()

    def run(self, name, *args):
        def fetch(output):
            result = output.cpu()
            output.view(-1).view(torch.uint8).fill_(255)  # the next output may get this memory
            return result

        return tree_map_only(torch.Tensor, fetch, getattr(torch.ops.torchqkern, name)(*args))


@pytest.fixture(scope="session")
def emulator():
    try:
        return simt.Emulator(simt.build())
    except SystemExit as failure:
        pytest.fail(f"the emulator: {failure}")


@pytest.fixture(params=["emulated"] + ["real"] * ("cuda" in DEVICES))
def gpu(request):
    """An emulated H100, which has every kernel, and this machine's GPU."""
    if request.param == "real":
        return RealGpu()
    emulator = request.getfixturevalue("emulator")
    emulator.use("H100")
    return emulator


@pytest.fixture
def redirected(gpu):
    """The test's own calls on CPU tensors go to the CUDA kernels."""
    with simt.Redirect(gpu):
        yield gpu


def pytest_collection_modifyitems(items):
    """The tests borrowed from the CPU take a few formats: each format has tests of its own here."""

    def is_spare(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_borrowed = item.path.name == "test_as_on_the_cpu.py"
        if not is_borrowed or params.get("gpu") != "emulated":
            return False
        is_heavy = "ragged" in item.name
        kept = FEW_FORMATS[:2] if is_heavy else FEW_FORMATS
        return params.get("format", kept[0]) not in kept or (
            is_heavy and params["activations"] == "int8"
        )

    items[:] = [item for item in items if not is_spare(item)]
