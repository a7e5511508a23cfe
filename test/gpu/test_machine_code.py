"""What nvcc made of the kernels: tensor-core instructions, and no spills."""

import os
import re
import shutil
import subprocess
import sysconfig
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
from matmuls import CUDA_GGML

from tools import cuda_toolkit
from tools.native_build import FPX_WIDTHS
from torchqkern._backends.cuda import LIBRARY_PATH
from torchqkern._formats import GGML

pytestmark = pytest.mark.skipif(not LIBRARY_PATH.exists(), reason="built without CUDA")
# Of a mangled name: the engine, then FPx's width or GGML's format, then the type.
MATMUL = re.compile(r"\d+(w?g?mma)_kernelI\w*?(Li\d|FormatIdE\d+)E+LNS_5DTypeE(\d)E")
ATTENTION = re.compile(r"\d+(attention)_kernelI()LNS_5DTypeE(\d)E")
INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)([^;]*);")
DTYPES = {"1": "bf16", "2": "f16"}
WIDTHS = [f"Li{bits}" for bits in FPX_WIDTHS]
GGML_IDS = [f"FormatIdE{GGML.index(format)}" for format in CUDA_GGML]


class Kernel(NamedTuple):
    arch: str
    engine: str | None  # None off the tensor cores
    format: str | None
    dtype: str | None
    name: str
    opcodes: list[str]
    main_loop: list[str]


def cuobjdump(*arguments):
    """It and nvdisasm come with a full toolkit, and from PyPI."""
    toolkit = cuda_toolkit.find()
    folders = [*Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin"), os.environ["PATH"]]
    path = os.pathsep.join(
        map(str, folders + ([toolkit.include.parent / "bin"] if toolkit else []))
    )
    program = shutil.which("cuobjdump", path=path)
    assert program, "needs cuobjdump: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm"
    command = [program, *arguments, LIBRARY_PATH]
    return subprocess.check_output(command, text=True, env={**os.environ, "PATH": path})


def main_loop(code):
    """The opcodes of the widest loop that holds an MMA, from (address, opcode, operands)."""
    index = {int(address, 16): i for i, (address, _, _) in enumerate(code)}
    opcodes = [opcode for _, opcode, _ in code]
    loops = [
        opcodes[index[int(target[1], 16)] : i + 1]
        for i, (_, opcode, operands) in enumerate(code)
        if opcode.startswith("BRA") and (target := re.search(r"0x(\w+)\s*$", operands))
    ]
    with_mma = (loop for loop in loops if any(o.startswith(("HMMA", "HGMMA")) for o in loop))
    return max(with_mma, key=len, default=[])


@pytest.fixture(scope="module")
def every_kernel():
    """Each that can run on its architecture."""
    found = []
    for part in cuobjdump("-sass").split("code for sm_")[1:]:
        arch = part.split()[0]
        for function in part.split("Function : ")[1:]:
            name = function.partition("\n")[0]
            match = MATMUL.search(name) or ATTENTION.search(name)
            engine, format, dtype = (match[1], match[2], DTYPES[match[3]]) if match else [None] * 3
            if (engine != "wgmma" or arch == "90a") and (arch, dtype) != ("75", "bf16"):
                code = INSTRUCTION.findall(function)
                opcodes = [opcode for _, opcode, _ in code]
                found.append(Kernel(arch, engine, format, dtype, name, opcodes, main_loop(code)))
    if not found and not cuobjdump("-lelf").strip():
        pytest.skip("built as PTX alone")
    return found


@pytest.fixture(scope="module")
def kernels(every_kernel):
    return [kernel for kernel in every_kernel if kernel.engine]


def count(kernel, *prefixes):
    return sum(opcode.startswith(prefixes) for opcode in kernel.opcodes)


def test_every_format_and_attention_have_both_types(kernels):
    for arch in {kernel.arch for kernel in kernels} - {"75"}:
        kinds = [*product(["mma"], WIDTHS + GGML_IDS), ("attention", "")]
        kinds += product(["wgmma"] * (arch == "90a"), WIDTHS)
        expected = {(*kind, dtype) for kind in kinds for dtype in DTYPES.values()}
        assert {kernel[1:4] for kernel in kernels if kernel.arch == arch} == expected
    assert kernels


def test_each_type_has_its_own_tensor_core_instruction_with_fp32_sums(kernels):
    for kernel in kernels:
        shape = "1688" if kernel.arch == "75" else "16816"
        opcode = r"HGMMA\.64x\d+x16" if kernel.engine == "wgmma" else rf"HMMA\.{shape}"
        pattern = opcode + (r"\.F32\.BF16" if kernel.dtype == "bf16" else r"\.F32")
        used = {name for name in kernel.opcodes if re.match("HG?MMA", name)}
        assert used and all(re.fullmatch(pattern, name) for name in used), (kernel[:5], used)


def test_copies_are_asynchronous(kernels):
    for kernel in kernels:
        if kernel.arch != "75":
            assert count(kernel, "UTMALDG" if kernel.engine == "wgmma" else "LDGSTS"), kernel[:5]


def test_wgmma_is_not_serialized(kernels):
    """Where ptxas cannot follow the registers it waits after each one; the source has 3 waits."""
    for kernel in kernels:
        if kernel.engine == "wgmma":
            assert count(kernel, "WARPGROUP.DEPBAR") < count(kernel, "HGMMA"), kernel[:5]


@pytest.fixture(scope="module")
def tuned(every_kernel):
    found = [kernel for kernel in every_kernel if kernel.arch in ("80", "90a")]
    if not found:
        pytest.skip("built for neither 8.0 nor 9.0")
    return found


def test_nothing_is_spilled(tuned):
    """A GGML kernel may keep a value on the stack from before its main loop until after it."""
    for kernel in tuned:
        opcodes = kernel.main_loop if kernel.format in GGML_IDS else kernel.opcodes
        assert opcodes and not any(o.startswith(("LDL", "STL")) for o in opcodes), kernel[:5]


def test_q4_k_has_the_instructions_to_keep_up_with_memory(tuned):
    """An H100 can issue 5.5 for each weight that it reads; an A100, more."""
    q4_k = GGML_IDS[CUDA_GGML.index("q4_k")]
    for arch in {kernel.arch for kernel in tuned}:
        # The tiling for one token, where a lane has 32 weights of each of four tiles in a step.
        (loop,) = (
            k.main_loop
            for k in tuned
            if k[:4] == (arch, "mma", q4_k, "bf16") and "E1ELi7E" in k.name
        )
        assert sum(opcode.startswith("HMMA") for opcode in loop) == 4 * 4 + 4
        assert len(loop) / (4 * 32) < 4.5
