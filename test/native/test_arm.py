"""The NEON kernels under qemu: the ops' own tests, and the harness."""

import subprocess

import pytest
import test_attention_op
import test_attention_op_rows
import test_linear
import test_moe
import torch
from arm_build import CORES, ISAS, command, needs_qemu
from native_flags import SUITES
from remote import Remote
from support import assert_same, every_format

pytestmark = needs_qemu
ops = torch.ops.torchqkern

# These would spend minutes in qemu on the drivers, which are the same on every CPU.
TOO_LONG = {
    "test_a_long_prompt",
    "test_bands_of_tiles_give_the_bits_of_single_tiles",
    "test_results_do_not_depend_on_the_thread_count",
    "test_matmul_matches_the_reference",
    "test_ffn_matches_the_reference",
    "test_any_sizes_and_routing",
    "test_a_long_prompt_at_any_thread_count",
    "test_a_wide_busy_expert_is_taken_in_bands",
    "test_a_batch_too_large_for_one_wave",
    "test_bits_depend_on_neither_threads_nor_batch",
    "test_long_sums_stay_accurate",
    "test_options_combine",
}


def borrowed(*modules):
    """A class of the modules' tests, which then take this file's fixtures."""
    found = {name: getattr(m, name) for m in modules for name in dir(m) if name.startswith("test_")}
    kept = {name: staticmethod(test) for name, test in found.items() if name not in TOO_LONG}
    return pytest.mark.usefixtures("isa")(type("Tests", (), kept))


TestLinear = borrowed(test_linear)
TestMoe = borrowed(test_moe)
TestAttention = borrowed(test_attention_op, test_attention_op_rows)


@pytest.fixture(scope="module", params=ISAS)
def server(request):
    remote = Remote(command("server", request.param))
    yield remote
    remote.close()
    assert remote.calls


@pytest.fixture
def isa(server):
    with server:
        yield


@pytest.fixture
def backend():
    return torch.device("cpu")


@every_format
def test_quantizing_gives_the_bytes_of_this_cpu(format, server):
    weight = torch.randn(9, 512) * torch.logspace(-6, 2, 9)[:, None]
    expected = ops.quantize(weight, format)
    with server:
        assert_same(ops.quantize(weight, format), expected)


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
