"""What is particular to the NEON kernels under qemu. The tests of the ops run there too."""

import subprocess

import pytest
import remote
import torch
from arm_build import CORES, ISAS, command, needs_qemu
from native_flags import SUITES
from support import assert_same, every_encoded_format

pytestmark = needs_qemu
ops = torch.ops.torchqkern


@every_encoded_format
@pytest.mark.parametrize("name", ISAS)
def test_quantizing_gives_the_bytes_of_this_cpu(format, name):
    weight = torch.randn(9, 512) * torch.logspace(-6, 2, 9)[:, None]
    expected = ops.quantize(weight, format)
    with remote.running(name):
        assert_same(ops.quantize(weight, format), expected)


def test_the_server_computes_the_ops():
    with remote.Remote(["true"]), pytest.raises((AssertionError, BrokenPipeError)):
        ops.quantize(torch.ones(1, 32), "q8_0")


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("name", ISAS)
def test_the_harness(name, suite):
    assert int(subprocess.check_output([*command("harness", name), suite])) > 0


@pytest.mark.parametrize(("name", "older"), [("neon", "portable"), ("i8mm", "neon")])
def test_a_core_is_offered_only_what_it_has(name, older):
    def starts(isa):
        arguments = command("server", isa, CORES[older])
        return subprocess.run(arguments, input=b"", capture_output=True).returncode == 0

    assert starts(older) and not starts(name)
