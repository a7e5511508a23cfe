"""The instruction sets that the CPU kernels are compiled for, and the flags of each.

csrc/cpu/isa.cpp checks at run time for the same features.
"""

import os
import platform
import subprocess

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
_NEON = "-march=armv8.2-a+dotprod"


def _flags(isa: str, vector_bytes: int, features: list[str]) -> list[str]:
    return [
        *features,
        f"-DTQ_ISA={isa}",
        f"-DTQ_ISA_HEADER=<cpu/kernels/isa/{isa}.h>",
        f"-DTQ_VECTOR_BYTES={vector_bytes}",
    ]


def is_gcc(compiler: list[str]) -> bool:
    command = [*compiler, "-dM", "-E", "-x", "c++", os.devnull]
    try:
        return "__clang__" not in subprocess.check_output(command, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"building torchqkern needs a C++20 compiler; set CXX ({error})") from None


def compiler_flags(compiler: list[str], machine: str = platform.machine()) -> dict[str, list[str]]:
    isas: dict[str, tuple[int, list[str]]] = {"portable": (16, [])}
    if machine in ("x86_64", "AMD64"):
        isas |= {"avx2": (32, _AVX2), "avx512": (64, _AVX512)}
    if machine in ("aarch64", "arm64"):
        # GCC would move loads up before it allocates registers, and then spill a tile's sums.
        in_order = ["-fno-schedule-insns"] * is_gcc(compiler)
        isas |= {"neon": (16, [_NEON, *in_order]), "i8mm": (16, [f"{_NEON}+i8mm", *in_order])}
    return {isa: _flags(isa, *description) for isa, description in isas.items()}
