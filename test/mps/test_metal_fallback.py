"""A shader that does not compile, or is wrong, gives one warning and the right results."""

import shutil
import warnings

import metal_backend
import pytest
import torch
from attention_op_support import assert_attends, ops, random_inputs
from metal_backend import ON_A_MAC, emulated_only
from redirect import Redirect, has_kernel
from support import assert_near, assert_same, random_weight
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchqkern as tq
from torchqkern import cli
from torchqkern._backends import mps
from torchqkern._backends.mps import attention, products, shader, trust
from torchqkern._backends.mps.ops import KERNELS
from torchqkern.cli import _check


@pytest.fixture
def fresh(compiler, monkeypatch):
    """As in a new process: nothing has been compiled or checked."""
    caches = shader.shader, products._product_shader, attention._plan
    monkeypatch.setattr(trust, "FAULTS", {})
    for cache in caches:
        cache.cache_clear()
    with Redirect(metal_backend.run):
        yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def spoil(fresh, tmp_path, monkeypatch):
    """Edits a copy of the shaders."""
    monkeypatch.setattr(shader, "SOURCES", shutil.copytree(shader.SOURCES, tmp_path / "shaders"))

    def edit(file, old, new):
        text = (shader.SOURCES / file).read_text()
        assert old in text
        (shader.SOURCES / file).write_text(text.replace(old, new))

    return edit


def multiplies(tokens=1):
    weight, values = random_weight("q4_0", 9, 64)
    x = torch.randn(tokens, 64)
    assert_near(tq.linear(x, weight), x.double() @ values.T)


def attends():
    assert_attends(*random_inputs(2, 140, 19, 10), softcap=2.0)


def writes():
    rows, cache = torch.randn(3, 32), torch.empty(3, 18, dtype=torch.uint8)
    ops.kv_write(cache, rows, "q4_0")
    assert_same(cache, ops.quantize(rows, "q4_0")[0])


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
        work()
    return [str(warning.message) for warning in caught]


def test_a_shader_that_does_not_compile(spoil):
    spoil("linear/matvec.metal", "float own = 0.0f;", "float own = undeclared;")
    (message,) = warnings_of(multiplies)
    assert "Product(format='q4_0', dtype=torch.float32, tokens=1" in message
    assert "does not compile" in message and "matvec.metal:" in message and "undeclared" in message
    assert warnings_of(lambda: multiplies(tokens=9)) == []  # another shader, still in use


@pytest.mark.parametrize(
    ("file", "old", "new", "work"),
    [
        ("formats/q4_0.h", "part), 8.0f)", "part), 7.0f)", multiplies),
        ("fragment.h", "(lane >> 1 & 3u)", "(~lane >> 1 & 3u)", lambda: multiplies(tokens=9)),
        ("attention/attend.metal", "precise::tanh(logit)", "logit", attends),
        ("attention/attend.metal", "if (hides_any) screen", "if (false) screen", attends),
        ("attention/merge.metal", "uint s = 0", "uint s = 1", attends),
        ("attention/write_blocks.metal", "codes[1] << 4", "codes[0] << 4", writes),
    ],
    ids=["a format", "the map of lanes", "softcap", "hidden NaN", "merge", "an encoder"],
)
def test_a_shader_that_disagrees(spoil, file, old, new, work):
    spoil(file, old, new)
    (message,) = warnings_of(work)
    assert "disagrees with the reference" in message and "check --device mps" in message


@emulated_only
def test_a_gpu_with_wider_simdgroups(fresh, monkeypatch):
    monkeypatch.setattr("metal_emulator._Function.thread_execution_width", 64)
    (message,) = warnings_of(multiplies)
    assert "simdgroups of 32 threads, and this GPU has 64" in message


def test_the_check_neither_heeds_nor_changes_the_callers_state(fresh):
    weight, values = random_weight("q4_0", 9, 64)
    x, state = torch.ones(1, 64), torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            y = tq.linear(x, weight)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_near(y, x.double() @ values.T)
    assert list(trust.FAULTS.values()) == [None]
    assert_same(torch.get_rng_state(), state)


class NoFloat64(TorchDispatchMode):
    """MPS has none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in tree_leaves(result)]
        return result


@pytest.fixture
def few_checks(fresh, monkeypatch):
    """Lets `check --device mps` run here, on few formats."""
    for name, formats in {"GGML": ("q4_k",), "FPX": ("fp6_e3m2",), "KV": ("f16", "q5_1")}.items():
        monkeypatch.setattr(_check, name, formats)
    if not ON_A_MAC:
        monkeypatch.setattr(_check, "run", lambda _: _check._run_checks("mps", torch.device("cpu")))
        monkeypatch.setattr(_check.weights, "activation_modes", lambda _: ("float",))
        monkeypatch.setattr(mps, "why_unavailable", lambda: None)
        monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M0")
        monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1 << 33)


@emulated_only
def test_with_no_shader_at_all_every_op_is_right_and_the_report_says_why(
    few_checks, monkeypatch, capsys
):
    def refuse(source):
        raise SyntaxError("program_source:1: no\nsecond line")

    def run(self, *arguments, run=trust.Kernel.run):
        trust._check(self, torch.device("cpu"))
        with NoFloat64():
            run(self, *arguments)

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    monkeypatch.setattr(trust.Kernel, "run", run)
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
    assert cli.main(["check", "--device", "mps"]) == 1
    report = capsys.readouterr().out
    assert "gpu: Apple M0\nmemory: 8.0 GiB\n" in report
    assert "settings: PYTORCH_MPS_FAST_MATH=1\n" in report
    assert [line.split()[1] for line in report.splitlines() if "FAILED  " in line] == ["shaders"]
    assert "    Gate() does not compile or run: program_source:1: no\n    second line\n" in report
    assert "Gate()" in tq.info()["mps"]["fallbacks"]


def test_the_report_of_sound_shaders(few_checks, monkeypatch, capsys):
    checks = [("hadamard", _check.attention.hadamard, ("f16",))]
    monkeypatch.setattr(_check, "_checks", lambda _: checks)
    assert cli.main(["check", "--device", "mps"]) == 0
    assert "shaders                 ok      3 cases\nall 6 cases passed" in capsys.readouterr().out


@pytest.mark.skipif(ON_A_MAC, reason="needs a machine without Metal")
def test_without_a_mac(capsys):
    assert tq.info()["mps"]["available"] is False
    assert "has not run on Apple hardware" in tq.info()["mps"]["checked_on"]
    with pytest.raises(SystemExit):
        cli.main(["check", "--device", "mps"])
    assert "mps is not there: torch" in capsys.readouterr().err


def test_every_op_that_computes_on_a_device_has_a_kernel():
    names = {s.name for s in torch._C._jit_get_all_schemas() if s.name.startswith("torchqkern::")}
    on_mps = {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "MPS")}
    assert on_mps == {f"torchqkern::{name}" for name in KERNELS}
    others = {name for name in names - on_mps if "::_" not in name}
    lacking = {name for name in others if not has_kernel(name, "CompositeExplicitAutograd")}
    assert lacking == {"torchqkern::quantize"}
