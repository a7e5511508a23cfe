"""What nvcc made of the matmul kernels: tensor-core instructions, and no spills."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tools import cuda_toolkit
from tools.native_build import FPX_WIDTHS
from torchqkern._cuda import LIBRARY_PATH

pytestmark = pytest.mark.skipif(not LIBRARY_PATH.exists(), reason="built without CUDA")
KERNEL = re.compile(r"\d+(w?g?mma)_kernelILi(\d)ELNS_5DTypeE(\d)E")
DTYPES = {"1": "bf16", "2": "f16"}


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


@pytest.fixture(scope="module")
def kernels():
    """(arch, engine, bits, dtype, the instructions in it) for each matmul kernel that can run."""
    found = []
    for part in cuobjdump("-sass").split("code for sm_")[1:]:
        arch = part.split()[0]
        for function in part.split("Function : ")[1:]:
            if match := KERNEL.search(function.partition("\n")[0]):
                engine, bits, dtype = match[1], int(match[2]), DTYPES[match[3]]
                if (engine == "mma" or arch == "90a") and (arch, dtype) != ("75", "bf16"):
                    names = re.findall(r"\*/\s+(?:@\S+\s+)?([A-Z][\w.]+)", function)
                    found.append((arch, engine, bits, dtype, names))
    if not found and not cuobjdump("-lelf").strip():
        pytest.skip("built as PTX alone")
    return found


def test_every_width_has_both_types(kernels):
    for arch in {arch for arch, *_ in kernels} - {"75"}:
        engines = ["mma", "wgmma"] if arch == "90a" else ["mma"]
        expected = {(e, b, d) for e in engines for b in FPX_WIDTHS for d in DTYPES.values()}
        assert {kernel[1:4] for kernel in kernels if kernel[0] == arch} == expected
    assert kernels


def test_each_type_has_its_own_tensor_core_instruction(kernels):
    for arch, engine, _, dtype, names in kernels:
        shape = "1688" if arch == "75" else "16816"
        opcode = rf"HMMA\.{shape}" if engine == "mma" else r"HGMMA\.64x\d+x16"
        pattern = opcode + (r"\.F32\.BF16" if dtype == "bf16" else r"\.F32")
        used = {name for name in names if re.match("HG?MMA", name)}
        assert used and all(re.fullmatch(pattern, name) for name in used), (arch, dtype, used)


def test_copies_are_asynchronous(kernels):
    for arch, engine, _, _, names in kernels:
        if arch != "75":
            assert any(
                name.startswith("LDGSTS" if engine == "mma" else "UTMALDG") for name in names
            )


def test_wgmma_is_not_serialized(kernels):
    """Where ptxas cannot follow the registers it waits after each one; the source has 3 waits."""
    for _, engine, bits, dtype, names in kernels:
        if engine == "wgmma":
            waits = sum(name.startswith("WARPGROUP.DEPBAR") for name in names)
            assert waits < sum(name.startswith("HGMMA") for name in names), (bits, dtype)


def test_no_kernel_spills(kernels):
    assert [k[:4] for k in kernels if any(name.startswith(("LDL", "STL")) for name in k[4])] == []
