"""Describes the native libraries and builds them with ninja.

`_C` holds the op schemas and the CPU back end, `_C_cuda` the CUDA one. Both use torch's stable
ABI and no Python API. torch's own BuildExtension cannot compile one file several times with
different flags, nor build CUDA against a CPU wheel, so the ninja file is written here.
"""

import fcntl
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tools import cpu_isas, cuda_toolkit, format_headers
from tools.format_headers import FPX_WIDTHS

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"
KERNELS = sorted((CSRC / "cpu").glob("**/kernels/*.cpp"))
BUILD = ROOT / "build" / "native"

GGML_PARTS = 6  # kGgmlParts of csrc/cuda/linear/kernels.h
CXX = shlex.split(os.environ.get("CXX", "c++"))
INCLUDES = [f"-I{CSRC}", f"-I{format_headers.FOLDER}"]
CXX_FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", *INCLUDES]
TORCH_2_10 = "0x020a000000000000"
# An op runs on a thread with 128 KiB of stack, which is musl's default, and its workers on 64 KiB.
# At most two drivers with large frames lie under one kernel, and only one of them on a worker.
DRIVER_FRAME_BYTES, KERNEL_FRAME_BYTES = 24 << 10, 48 << 10


@dataclass(frozen=True)
class Unit:
    """One compiler run. `variant` tells apart several runs on the same source."""

    source: Path
    command: list[str]
    variant: str = ""

    @property
    def object(self) -> str:
        return f"{self.source.relative_to(ROOT).with_suffix('')}{self.variant}.o"


@dataclass(frozen=True)
class Library:
    name: str
    units: list[Unit]
    link_flags: list[str]
    linker: tuple[str, ...] = (*CXX, "-shared")
    suffix: str = ".so"


def _torch_dir() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SystemExit("building torchqkern needs torch 2.10 or newer: install it first")
    return Path(spec.origin).parent


def torch_flags() -> list[str]:
    return ["-isystem", str(_torch_dir() / "include"), f"-DTORCH_TARGET_VERSION={TORCH_2_10}"]


def _host_command() -> list[str]:
    return [*CXX, *CXX_FLAGS, *torch_flags()]


def torch_link_flags() -> list[str]:
    return [f"-L{_torch_dir() / 'lib'}", "-ltorch_cpu"]


def _frame_limit(size: int) -> list[str]:
    """Frames depend on the compiler, so only the project's own builds stop at a larger one."""
    warning = f"-Wframe-larger-than={size}"
    if os.environ.get("TORCHQKERN_STRICT", "0") == "0":
        return [warning]
    return [warning, "-Werror=frame-larger-than" + f"={size}" * cpu_isas.is_gcc(CXX)]


def kernel_units(isa: str, command: list[str]) -> list[Unit]:
    return [Unit(source, command, f".{isa}") for source in KERNELS]


def cpu_library() -> Library:
    """Sources in a folder named kernels are compiled once per instruction set, the rest once."""
    sources = [*(CSRC / "common").rglob("*.cpp"), *(CSRC / "cpu").rglob("*.cpp")]
    host = [*_host_command(), *_frame_limit(DRIVER_FRAME_BYTES)]
    units = [Unit(s, host) for s in sorted(sources) if s not in KERNELS]
    for isa, flags in cpu_isas.compiler_flags(CXX).items():
        units += kernel_units(isa, [*CXX, *CXX_FLAGS, *flags, *_frame_limit(KERNEL_FRAME_BYTES)])
    return Library("_C", units, torch_link_flags())


def cuda_units(host: list[str], nvcc: list[str]) -> list[Unit]:
    """A family's instances are compiled in parts, so that they build in parallel; the rest once."""
    cuda = CSRC / "cuda"
    parts = {
        cuda / "linear/fpx/instances.cu": ("TQ_BITS", FPX_WIDTHS),
        cuda / "linear/ggml/instances.cu": ("TQ_PART", range(GGML_PARTS)),
    }
    units = [Unit(source, host) for source in sorted(cuda.rglob("*.cpp"))]
    units += [Unit(source, nvcc) for source in sorted(set(cuda.rglob("*.cu")) - set(parts))]
    for source, (macro, values) in parts.items():
        units += [Unit(source, [*nvcc, f"-D{macro}={value}"], f".{value}") for value in values]
    return units


def _cuda_library(toolkit: cuda_toolkit.Toolkit) -> Library:
    host = [*_host_command(), "-isystem", str(toolkit.include)]
    nvcc = [str(toolkit.nvcc), "-std=c++20", "-O3", *INCLUDES, *toolkit.gencode_flags()]
    nvcc += ["--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    units = cuda_units(host, nvcc)
    runtime = [
        f"-L{toolkit.lib}",
        "-lcudart_static",
        "-ldl",
        "-lrt",
        "-lpthread",
        "-Wl,--exclude-libs,ALL",
    ]
    return Library("_C_cuda", units, [*torch_link_flags(), *runtime])


def libraries() -> list[Library]:
    toolkit = cuda_toolkit.find()
    return [cpu_library()] + ([_cuda_library(toolkit)] if toolkit else [])


def _ninja_file(libs: list[Library]) -> str:
    def path(p: Path | str) -> str:
        return str(p).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    def words(command: list[str]) -> str:
        return shlex.join(command).replace("$", "$$")

    lines = [
        "rule compile",
        "  command = $compiler -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "  description = compile $out",
        "rule link",
        "  command = $linker $in $flags -o $out",
        "  description = link $out",
    ]
    for unit in {unit.object: unit for lib in libs for unit in lib.units}.values():
        lines += [f"build {path(unit.object)}: compile {path(unit.source)}"]
        lines += [f"  compiler = {words(unit.command)}"]
    for lib in libs:
        objects = " ".join(path(unit.object) for unit in lib.units)
        lines += [f"build {lib.name}{lib.suffix}: link {objects}"]
        lines += [f"  linker = {words(list(lib.linker))}", f"  flags = {words(lib.link_flags)}"]
    return "\n".join(lines) + "\n"


def run_ninja(libs: list[Library], directory: Path) -> None:
    """Brings `directory`/NAME.so up to date for each library."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    ninja = shutil.which("ninja", path=search_path)
    if ninja is None:
        raise SystemExit("building torchqkern needs ninja: pip install ninja")
    format_headers.write()
    directory.mkdir(parents=True, exist_ok=True)
    jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
    with (directory / "ninja.lock").open("w") as lock:  # pytest's workers may build at once
        fcntl.flock(lock, fcntl.LOCK_EX)
        (directory / "build.ninja").write_text(_ninja_file(libs))
        if subprocess.run([ninja, "-C", str(directory), "-j", jobs], check=False).returncode:
            raise SystemExit("compiling torchqkern failed; the compiler's messages are above")


def build(targets: dict[Path, Library]) -> None:
    """Brings each library up to date and copies it to its path."""
    run_ninja(list(targets.values()), BUILD)
    for destination, lib in targets.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(BUILD / f"{lib.name}.so", destination)
