"""The CPU kernels and drivers under AddressSanitizer and UBSan, without torch.

They are compiled with no optimization or inlining. That is several times quicker, and leaves every
inline function as a symbol.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from native_flags import (
    COMPILER_FLAGS,
    DETECTION_FLAGS,
    DRIVERS,
    HARNESS,
    NO_INLINING,
    SUITES,
    every_isa,
)

from tools import format_headers
from tools.native_build import CSRC, CXX, INCLUDES, KERNELS
from torchqkern._backends import cpu

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-pthread"]
SANITIZE += ["-fno-sanitize=null,vptr"]  # ASan finds those too, and they double the code
COMPILE = [*CXX, "-std=c++20", *NO_INLINING, *INCLUDES, *SANITIZE, "-c"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    format_headers.write()
    folder = tmp_path_factory.mktemp("native")
    units = {
        f"{source.parents[1].name}_{source.stem}.{isa}.o": [source, *flags]
        for source in KERNELS
        for isa, flags in COMPILER_FLAGS.items()
    }
    units |= {f"{Path(name).name}.o": [CSRC / f"cpu/{name}.cpp"] for name in DRIVERS}
    units["isa.o"] += DETECTION_FLAGS
    units |= {f"test_{name}.o": [Path(__file__).with_name(f"{name}.cpp")] for name in HARNESS}

    def compile_unit(name):
        subprocess.run([*COMPILE, *units[name], "-o", folder / name], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_unit, units))
    subprocess.run([*CXX, *SANITIZE, *units, "-o", "harness"], cwd=folder, check=True)
    return folder


def run(build, isa, suite):
    result = subprocess.run([build / "harness", isa, suite], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert int(result.stdout) > 0


@every_isa
@pytest.mark.parametrize("suite", SUITES)
def test_kernels_are_clean(build, isa, suite):
    run(build, isa, suite)


def test_long_inputs_and_many_threads_are_clean(build):
    run(build, cpu.cpu_isas()[-1], "threads")


@pytest.mark.parametrize("name", COMPILER_FLAGS)
def test_no_function_is_shared_between_instruction_sets(build, name):
    """The linker keeps one copy of such a function, which may need a wider CPU than its caller."""
    objects = build.glob(f"*.{name}.o")
    symbols = subprocess.check_output(["nm", "--demangle", "--defined-only", *objects], text=True)
    weak = [line for line in symbols.splitlines() if " W " in line]
    assert weak
    assert [line for line in weak if f"tq::{name}::" not in line] == []
