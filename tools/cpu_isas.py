"""The instruction sets that the CPU kernels are compiled for, and the flags of each."""

import platform

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]


def compiler_flags() -> dict[str, list[str]]:
    isas: dict[str, list[str]] = {"portable": []}
    if platform.machine() in ("x86_64", "AMD64"):
        isas["avx2"] = _AVX2
    return {isa: [*flags, f"-DTQ_ISA={isa}"] for isa, flags in isas.items()}
