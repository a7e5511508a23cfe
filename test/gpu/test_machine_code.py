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
OTHERS = re.compile(r"\d+((?:wgmma_|decode_)?attention|backward|decode)_kernelI()LNS_5DTypeE(\d)E")
HOPPERS = ("wgmma", "wgmma_attention")
INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)([^;]*);")
DTYPES = {"0": "f32", "1": "bf16", "2": "f16"}
WIDTHS = [f"Li{bits}" for bits in FPX_WIDTHS]
GGML_IDS = [f"FormatIdE{GGML.index(format)}" for format in CUDA_GGML]
# The bits of a step's loads: six bytes of scales, four tiles of codes, and the factors.
Q4_K_LOADS = sorted(["", "U16", *["128"] * 4, "64"])


class Kernel(NamedTuple):
    arch: str
    engine: str | None  # None off the tensor cores
    format: str | None
    dtype: str | None
    name: str
    opcodes: list[str]
    loops: list[list[str]]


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


def hot_loops(code):
    """The opcodes of each innermost loop that holds an MMA, from (address, opcode, operands)."""
    index = {int(address, 16): i for i, (address, _, _) in enumerate(code)}
    opcodes = [opcode for _, opcode, _ in code]
    last = max((i for i, opcode in enumerate(opcodes) if opcode == "EXIT"), default=0)
    spans = [  # after the last exit lie rare paths, which jump back into their loops
        (index[int(target[1], 16)], i + 1)
        for i, (_, opcode, operands) in enumerate(code[:last])
        if opcode.startswith("BRA") and (target := re.search(r"0x(\w+)\s*$", operands))
    ]
    spans = [s for s in spans if any(re.match("HG?MMA", o) for o in opcodes[slice(*s)])]
    return [
        opcodes[slice(*s)]
        for s in spans
        if not any(t != s and s[0] <= t[0] and t[1] <= s[1] for t in spans)
    ]


@pytest.fixture(scope="module")
def every_kernel():
    """Each that can run on its architecture."""
    found = []
    for part in cuobjdump("-sass").split("code for sm_")[1:]:
        arch = part.split()[0]
        for function in part.split("Function : ")[1:]:
            name = function.partition("\n")[0]
            match = MATMUL.search(name) or OTHERS.search(name)
            engine, format, dtype = (match[1], match[2], DTYPES[match[3]]) if match else [None] * 3
            if (engine not in HOPPERS or arch == "90a") and (
                arch != "75" or dtype in ("f16", None)
            ):
                code = INSTRUCTION.findall(function)
                opcodes = [opcode for _, opcode, _ in code]
                found.append(Kernel(arch, engine, format, dtype, name, opcodes, hot_loops(code)))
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
        engines = ["mma", "wgmma"] if arch == "90a" else ["mma"]
        others = ["decode", "attention", "decode_attention", "backward"]
        others += ["wgmma_attention"] * (arch == "90a")
        kinds = [*product(engines, WIDTHS + GGML_IDS), *product(others, [""])]
        expected = {(*kind, dtype) for kind in kinds for dtype in ("f16", "bf16")}
        found = {kernel[1:4] for kernel in kernels if kernel.arch == arch}
        assert found == expected | {("attention", "", "f32")}
    assert kernels


def test_each_type_has_its_own_tensor_core_instruction_with_fp32_sums(kernels):
    for kernel in kernels:
        shape = "1688" if kernel.arch == "75" or kernel.dtype == "f32" else "16816"
        opcode = r"HGMMA\.64x\d+x16" if kernel.engine in HOPPERS else rf"HMMA\.{shape}"
        pattern = opcode + r"\.F32" + {"bf16": r"\.BF16", "f32": r"\.TF32"}.get(kernel.dtype, "")
        used = {name for name in kernel.opcodes if re.match("HG?MMA", name)}
        assert used and all(re.fullmatch(pattern, name) for name in used), (kernel[:5], used)


def test_copies_are_asynchronous(kernels):
    for kernel in kernels:
        if kernel.arch != "75":
            assert count(kernel, "UTMALDG" if kernel.engine in HOPPERS else "LDGSTS"), kernel[:5]


def test_wgmma_is_not_serialized(kernels):
    """Where ptxas cannot follow the registers it waits after each; the source has these waits."""
    for kernel in kernels:
        if waits := {"wgmma": 3, "wgmma_attention": 4}.get(kernel.engine):
            assert count(kernel, "WARPGROUP.DEPBAR") <= waits < count(kernel, "HGMMA"), kernel[:5]


def test_attention_takes_the_exponentials_while_wgmma_adds_up_values(kernels):
    for kernel in kernels:
        if kernel.engine == "wgmma_attention":
            (loop,) = kernel.loops
            _, during, after = " ".join(loop).split("WARPGROUP.DEPBAR")
            assert during.count("MUFU.EX2") > 8 * after.count("MUFU.EX2"), kernel[:5]
            assert count(kernel, "USETMAXREG") == 2


def test_kernels_that_deal_out_registers_start_with_all_of_them():
    """Else two warpgroups would wait for ever to take 232, of the three's 3 * 168."""
    usage = cuobjdump("-res-usage", "-arch", "sm_90a")
    counts = re.findall(r"(?:wgmma_attention_kernel|registers_probe)\S*\s+REG:(\d+)", usage)
    if not counts:
        pytest.skip("not built for 9.0")
    assert counts == ["168"] * 7


@pytest.fixture(scope="module")
def tuned(every_kernel):
    found = [kernel for kernel in every_kernel if kernel.arch in ("80", "90a")]
    if not found:
        pytest.skip("built for neither 8.0 nor 9.0")
    return found


def test_nothing_is_spilled(tuned):
    """A matmul may keep a value on the stack from before its hot loops until after them."""
    for kernel in tuned:
        is_matmul = kernel.engine in ("mma", "wgmma", "decode")
        parts = kernel.loops if is_matmul else [kernel.opcodes]
        assert parts and not any(o.startswith(("LDL", "STL")) for p in parts for o in p), kernel[:5]


def test_q4_k_has_the_instructions_to_keep_up_with_memory(tuned):
    """An H200 can issue 4.3 for each weight that it reads, and this loop has its loads too."""
    for arch in {kernel.arch for kernel in tuned}:
        (kernel,) = (k for k in tuned if k[:4] == (arch, "decode", "", "bf16") and "Lb1E" in k.name)
        assert len(kernel.loops) == len(CUDA_GGML) + len(FPX_WIDTHS)
        # A lane has 128 weights in a step. Q4_K alone has offsets, and these loads.
        (loop,) = (
            loop
            for loop in kernel.loops
            if sum(opcode.startswith("HMMA") for opcode in loop) == 16 + 2
            and sorted(re.findall(r"LDG\S*?(128|64|U16|) ", " ".join(loop))) == Q4_K_LOADS
        )
        assert len(loop) / 128 <= 2.3
