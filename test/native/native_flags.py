"""What the harness is made of, and how to compile each instruction set for this machine to run.

A CPU with AVX2 but not AVX-512 runs the AVX-512 source on SIMDe (Debian's libsimde-dev).
"""

import subprocess
from pathlib import Path

import pytest

from tools import cpu_isas
from tools.native_build import CXX
from torchqkern._backends import cpu


def _has_simde():
    source = "#if !__has_include(<simde/x86/avx512.h>)\n#error\n#endif\n"
    command = [*CXX, "-E", "-x", "c++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).returncode == 0


DRIVERS = ["isa", "linear/linear", "linear/multiplier", "linear/repack", "moe/moe", "moe/routing"]
DRIVERS += ["attention/attention", "attention/kernel_table", "attention/kv_rows", "layer/steps"]
DRIVERS += ["quantize/fpx", "quantize/quantizer", "layer/recurrent"]
HARNESS = ["harness", "attention", "layer", "team"]
SUITES = ["linear", "moe", "attention", "kv_rows", "layer", "team"]
NO_INLINING = ["-O0", "-Dalways_inline=unused"]  # SIMDe needs the name of some attribute there
COMPILER_FLAGS = cpu_isas.compiler_flags(CXX)
DETECTION_FLAGS = []  # for csrc/cpu/isa.cpp
_runnable = list(cpu.cpu_isas())

if _runnable[-1] == "avx2" and _has_simde():
    _runnable.append("avx512")
    COMPILER_FLAGS["avx512"] = [
        *(flag for flag in COMPILER_FLAGS["avx512"] if not flag.startswith("-mavx512")),
        f"-I{Path(__file__).with_name('emulated_avx512')}",
        "-Wno-psabi",
    ]
    DETECTION_FLAGS.append("-D__builtin_cpu_supports(feature)=true")

_cannot_run = pytest.mark.skip(reason="needs a CPU that has it; AVX2 and SIMDe will do for avx512")
every_isa = pytest.mark.parametrize(
    "isa",
    [pytest.param(isa, marks=[] if isa in _runnable else [_cannot_run]) for isa in COMPILER_FLAGS],
)
