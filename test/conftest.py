"""Fixtures for the back ends. A test that takes one runs on each that this machine has."""

import hypothesis
import pytest
import torch
from backends import backends
from simt import emulator
from support import DEVICES, DTYPES, FORMATS, formats_on

from torchqkern._backends import cpu

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--card", choices=emulator.GPUS, default="H100", help="the GPU to emulate")


def pytest_generate_tests(metafunc):
    fixtures = metafunc.fixturenames
    if "_chosen_backend" in fixtures:
        cases = [
            pytest.param(each, id=each.name, marks=[pytest.mark.emulated] * each.is_emulated)
            for each in backends(metafunc.config.getoption("card"))
        ]
        metafunc.parametrize("_chosen_backend", cases)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_taken(item):
    """Whether the test's back end or device, if it has one, takes this case."""
    parameters = _parameters(item)
    backend, format = parameters.get("_chosen_backend"), parameters.get("format")
    kind = backend.kind if backend else parameters.get("device")
    if kind in ("cuda", "mps") and format in FORMATS and not formats_on(kind, [format]):
        return False
    return backend is None or (
        parameters.get("activations", "float") in backend.activations
        and all(mark.args[0](backend) for mark in item.iter_markers("only"))
    )


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_taken, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a machine with a T4, any test is skipped once a product in BF16 is refused."""
    try:
        return (yield)
    except RuntimeError as error:
        is_refusal = "cuda" in DEVICES and "x is bfloat16, which needs" in str(error)
        if is_refusal and torch.bfloat16 not in emulator.RealGpu().dtypes():
            pytest.skip("this GPU has no BF16")
        raise


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def skip_unless_dtype_in(request):
    """For the fixtures that choose a GPU, since a T4 has no BF16."""

    def skip_unless(dtypes):
        if (dtype := _parameters(request.node).get("dtype")) in set(DTYPES) - set(dtypes):
            pytest.skip(f"this GPU has no {dtype}")

    return skip_unless


@pytest.fixture
def backend(_chosen_backend, skip_unless_dtype_in):
    """The test's ops, on CPU tensors, run on each of backends.py in turn."""
    skip_unless_dtype_in(_chosen_backend.dtypes)
    with _chosen_backend.running():
        yield _chosen_backend


@pytest.fixture(params=DEVICES)
def device(request):
    """For what depends on where tensors lie: the CPU on its best instruction set, and CUDA."""
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=cpu.cpu_isas())
def isa(request):
    """For what the CPU alone does: each instruction set that this machine runs."""
    with cpu.using_cpu_isa(request.param):
        yield request.param
