"""Finds nvcc and decides which GPU architectures to compile for."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

OLDEST_ARCH = 75
OLDEST_TOOLKIT = (12, 1)
# Machine code for 8.0 also runs on 8.6 and 8.9, and that for 10.0 and 12.0 on their minor versions.
DEFAULT_ARCHS = (75, 80, 90, 100, 120)
NAMED_ARCHS = {"Turing": "7.5", "Ampere": "8.0", "Ada": "8.9", "Hopper": "9.0"}
NAMED_ARCHS["Blackwell"] = "10.0 12.0"


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    include: Path
    lib: Path

    def gencode_flags(self) -> list[str]:
        arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
        if not arch_list:
            known = _output([str(self.nvcc), "--list-gpu-code"]).split()
            archs = [arch for arch in DEFAULT_ARCHS if f"sm_{arch}" in known]
            arch_list = _local_archs() or " ".join(f"{a // 10}.{a % 10}" for a in archs) + "+PTX"
        return gencode_flags(arch_list)


def gencode_flags(arch_list: str) -> list[str]:
    """nvcc's flags for a list written as TORCH_CUDA_ARCH_LIST is, such as "8.0;9.0+PTX"."""
    for name, numbers in NAMED_ARCHS.items():
        arch_list = arch_list.replace(name, numbers)
    flags = set()
    for entry in re.split(r"[;,\s]+", arch_list.strip("; ")):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if match is None or int(match[1] + match[2]) < OLDEST_ARCH:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; accepted are compute capabilities from 7.5 "
                f"up, such as '8.0;9.0+PTX', and the names {', '.join(NAMED_ARCHS)}"
            )
        arch = match[1] + match[2]
        target = "90a" if arch == "90" else arch  # wgmma exists only in sm_90a
        flags.add(f"-gencode=arch=compute_{target},code=sm_{target}")
        if match[3]:
            flags.add(f"-gencode=arch=compute_{arch},code=compute_{arch}")
    return sorted(flags)


def _output(command: list[str]) -> str:
    """What the command prints; nothing if it is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr if done.returncode == 0 else ""


def _local_archs() -> str:
    """The supported compute capabilities among this machine's GPUs."""
    listed = _output(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    found = re.findall(r"^\d+\.\d$", listed, re.MULTILINE)
    return " ".join(cap for cap in found if int(cap.replace(".", "")) >= OLDEST_ARCH)


def _locate() -> Toolkit | str:
    """The toolkit, or the reason why there is none to use."""
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=str(Path(home) / "bin") if home else None)
    if nvcc is None:
        return f"nvcc was not found {'under CUDA_HOME' if home else 'on PATH'}"
    release = re.search(r"release (\d+)\.(\d+)", _output([nvcc, "--version"]))
    if release is None or (int(release[1]), int(release[2])) < OLDEST_TOOLKIT:
        return f"{nvcc} is older than CUDA {OLDEST_TOOLKIT[0]}.{OLDEST_TOOLKIT[1]}"
    # nvcc on PATH may be a wrapper script; a dry run tells where the toolkit really is.
    here = re.search(r"_HERE_=(.*)", _output([nvcc, "--dryrun", "-c", "probe.cu"]))
    top = Path(here[1]).parent if here else Path(nvcc).resolve().parent.parent
    lib = top / "lib64" if (top / "lib64").is_dir() else top / "lib"
    return Toolkit(Path(nvcc), top / "include", lib)


def find() -> Toolkit | None:
    """The toolkit to build with. TORCHQKERN_CUDA=0 skips CUDA, and =1 insists on it."""
    wish = os.environ.get("TORCHQKERN_CUDA", "")
    if wish not in ("", "0", "1"):
        raise SystemExit(f"TORCHQKERN_CUDA must be 0, 1 or unset, got {wish!r}")
    found = "TORCHQKERN_CUDA is 0" if wish == "0" else _locate()
    if isinstance(found, Toolkit):
        return found
    if wish == "1":
        raise SystemExit(f"TORCHQKERN_CUDA is 1, but {found}")
    print(f"torchqkern: {found}, so this build is for CPU alone")
    return None
