"""The CUDA library behind one interface, for tests that choose its plans or the card."""

import pytest
from simt.emulator import RealGpu, emulated
from support import DEVICES


@pytest.fixture
def emulator():
    """An H100, which has every kernel, until the test chooses another card."""
    return emulated("H100")


@pytest.fixture(params=["emulated"] + ["real"] * ("cuda" in DEVICES))
def gpu(request, skip_unless_dtype_in):
    """The emulated card, and this machine's."""
    gpu = RealGpu() if request.param == "real" else emulated(request.config.getoption("card"))
    skip_unless_dtype_in(gpu.dtypes())
    return gpu
