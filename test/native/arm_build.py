"""Builds the torch-free kernels and drivers for aarch64, as they ship, for qemu to run."""

import shutil
from functools import cache
from pathlib import Path

import pytest
from native_flags import DRIVERS, HARNESS, NO_INLINING

from tools import cpu_isas
from tools.native_build import CSRC, CXX_FLAGS, ROOT, Library, Unit, kernel_units, run_ninja

ISAS = ["neon", "i8mm"]
HERE = Path(__file__).resolve().parent
FOLDER = ROOT / "build" / "aarch64"
COMPILER, DISASSEMBLER, QEMU = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-objdump", "qemu-aarch64"
# The oldest core that qemu has for each, so that a newer instruction faults.
CORES = {"portable": "cortex-a72", "neon": "neoverse-n1", "i8mm": "max,sve=off,pauth=off"}

needs_qemu = pytest.mark.skipif(
    not all(map(shutil.which, [COMPILER, DISASSEMBLER, QEMU])),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)


@cache
def built():
    """The folder of the objects, and of the programs `harness` and `server`."""
    shipped = [COMPILER, *CXX_FLAGS]
    quick = [*shipped, *NO_INLINING, "-w"]
    shared = [Unit(CSRC / f"cpu/{name}.cpp", shipped) for name in DRIVERS]
    for isa, flags in cpu_isas.compiler_flags([COMPILER], "aarch64").items():
        shared += kernel_units(isa, [*(shipped if isa in ISAS else quick), *flags])
    programs = []
    for name, sources in {"harness": HARNESS, "server": ["server"]}.items():
        own = [Unit(HERE / f"{source}.cpp", [*shipped, "-O1"]) for source in sources]
        programs.append(Library(name, shared + own, ["-static"], (COMPILER,), suffix=""))
    run_ninja(programs, FOLDER)
    return FOLDER


def command(program, isa, core=None):
    return [QEMU, "-cpu", core or CORES[isa], built() / program, isa]
