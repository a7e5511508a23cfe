"""The instruction sets that the CPU kernels are compiled for, and the flags of each.

csrc/cpu/isa.cpp checks at run time for the same features.
"""

import platform

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]


def _flags(isa: str, vector_bytes: int, features: list[str]) -> list[str]:
    return [
        *features,
        f"-DTQ_ISA={isa}",
        f"-DTQ_ISA_HEADER=<cpu/kernels/isa/{isa}.h>",
        f"-DTQ_VECTOR_BYTES={vector_bytes}",
    ]


def compiler_flags() -> dict[str, list[str]]:
    isas: dict[str, tuple[int, list[str]]] = {"portable": (16, [])}
    if platform.machine() in ("x86_64", "AMD64"):
        isas |= {"avx2": (32, _AVX2), "avx512": (64, _AVX512)}
    return {isa: _flags(isa, *description) for isa, description in isas.items()}
