"""The emulator catches what a Mac would: faults of the language, of memory and of order."""

import re
import subprocess
import sys
from pathlib import Path

import metal_emulator
import pytest
import torch
from metal_backend import emulated_only, shaders
from support import assert_same, random_weight

import torchqkern as tq
from torchqkern._backends.mps import shader
from torchqkern.cli._check import relative_error

ROOT = Path(__file__).parents[2]

SMALL = """\
#define TQ_SIMDGROUPS 1
#include <metal_stdlib>
using namespace metal;
{outside}
kernel void small(device float* data [[buffer(0)]], uint lane [[thread_index_in_simdgroup]]) {{
  {inside}
}}
"""


@pytest.fixture
def emulator(compiler, monkeypatch):
    for setting in ("seed", "removed_barrier"):
        monkeypatch.setattr(metal_emulator.settings, setting, 0)
    return metal_emulator


@emulated_only
@pytest.mark.parametrize(
    ("outside", "inside", "reason"),
    [
        ("", "float* p = nullptr;", "needs an address space"),
        ("void twice(const float& x) {}", "", "needs an address space"),
        ("", "auto p = reinterpret_cast<float4*>(data);", "needs an address space"),
        ("", "thread float* p = data;", "cannot initialize"),
        ("", "constant float* p = data;", "cannot initialize"),
        ("", "double x = 0;", "poisoned"),
        ("", "data[0] *= 0.5;", "a literal without f"),
        ("", "long long x = 0;", "no long long"),
        ("", "uint vertex = 0;", "poisoned"),
        ("", "auto f = [&](int i) { return i; };", "lambda"),
        ("", "if constexpr (true) data[0] = 0;", r"C\+\+17"),
        ("constexpr int kSize = 4;", "", "program scope"),
        ("float table[4];", "", "program scope"),
        ("struct A {\n  static constexpr int kSize = 4;\n};", "", "static variable"),
        ("struct A {};\nstruct B : A {};", "", "derived"),
        ("#include <cmath>", "", "no such header"),
        ("", "threadgroup float staged[8193];", "too much threadgroup memory"),
        ("void f() {\n  threadgroup float staged[8];\n}", "", "declared in the kernel"),
        ("", "float4 x = uint4(lane);", "cannot initialize"),
        ("", "float4 x = float4(1.0f, 2.0f);", "all its components"),
        ("", "data[min(lane, 3)] = 0;", "ambiguous"),
        ("", "data[0] = as_type<float>(ushort(lane));", "size"),
        ("", "data[0] = simd_shuffle(long(lane), ushort(0));", "not for simdgroup functions"),
        ("", "data[0] = erf(data[0]);", "undeclared"),
    ],
)
def test_what_metal_rejects_is_rejected(emulator, outside, inside, reason):
    with pytest.raises(SyntaxError, match=reason):
        emulator.check(SMALL.format(outside=outside, inside=inside))


@emulated_only
@pytest.mark.parametrize(
    ("inside", "fault"),
    [
        ("*reinterpret_cast<device float4*>(data + 1) = float4(0.0f);", "misaligned"),
        ("threadgroup float staged[8];\n  staged[lane] = 0;", "outside its array"),
        ("if (lane > 0) data[0] = simd_sum(1.0f);", "deadlock"),
        ("data[0] = lane > 0 ? simd_sum(1.0f) :\n simd_sum(2.0f);", "different simdgroup"),
    ],
)
def test_undefined_behaviour_faults(emulator, inside, fault):
    library = emulator.compile_shader(SMALL.format(outside="", inside=inside))
    with pytest.raises(RuntimeError, match=fault):
        library.small(torch.zeros(8), threads=(32, 1, 1), group_size=(32, 1, 1))


BARRIERS = [
    (path.relative_to(shader.SOURCES).as_posix(), number)
    for path in sorted(shader.SOURCES.rglob("*.*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"group_barrier\(", line)
]


@emulated_only
@pytest.mark.parametrize(("file", "line"), BARRIERS)
@shaders()
def test_each_barrier_is_needed_and_no_order_of_threads_matters(emulator, file, line):
    assert file == "linear/matmul.metal", "give this test a call that reaches the new barrier"
    weight, values = random_weight("q8_0", 64, 256)
    x = torch.randn(9, 256)
    first = tq.linear(x, weight)
    for emulator.settings.seed in range(1, 4):
        assert_same(tq.linear(x, weight), first)
    emulator.settings.removed_barrier = line
    assert relative_error(first, x @ values.float().T) < 1e-5
    assert relative_error(tq.linear(x, weight), first) > 0.1


def test_a_build_holds_every_shader(tmp_path):
    steps = ["egg_info", "--egg-base", tmp_path, "build_py", "--build-lib", tmp_path]
    subprocess.run([sys.executable, "setup.py", "-q", *steps], cwd=ROOT, check=True)
    in_sdist = (tmp_path / "torchqkern.egg-info" / "SOURCES.txt").read_text().splitlines()
    for path in (ROOT / "csrc" / "mps").rglob("*.*"):
        copy = tmp_path / "torchqkern/_backends/mps/shaders" / path.relative_to(ROOT / "csrc/mps")
        assert copy.read_text() == path.read_text()
        assert str(path.relative_to(ROOT)) in in_sdist
