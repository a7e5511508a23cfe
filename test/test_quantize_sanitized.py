"""The quantizers under AddressSanitizer and UBSan, at the widest vectors that this CPU has."""

import subprocess
from pathlib import Path

from tools import cpu_isas, format_headers
from tools.native_build import CSRC, CXX, INCLUDES
from torchqkern._backends import cpu
from torchqkern._formats import ENCODED


def test_quantizers_are_clean_under_sanitizers(tmp_path):
    format_headers.write()
    sources = [
        Path(__file__).with_suffix(".cpp"),
        CSRC / "cpu/quantize/kernels/encode_blocks.cpp",
        CSRC / "cpu/quantize/fpx.cpp",
        CSRC / "cpu/quantize/quantizer.cpp",
    ]
    flags = ["-std=c++20", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += [*INCLUDES, *cpu_isas.compiler_flags(CXX)[cpu.cpu_isas()[-1]]]
    program = tmp_path / "quantize"
    subprocess.run([*CXX, *flags, *sources, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{len(ENCODED)} formats\n"
