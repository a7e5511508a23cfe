"""Finds nvcc and decides which GPU architectures to compile for."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

OLDEST_ARCH = 75
OLDEST_TOOLKIT = (12, 1)
# Machine code also runs on the later minor versions, as that for 8.0 does on 8.6 and 8.9.
DEFAULT_ARCHS = (75, 80, 90, 100, 110, 120)
# torch's names. As there, those of a whole generation bring PTX, for the cards that follow it.
NAMED_ARCHS = {
    "Turing": "7.5+PTX",
    "Ampere": "8.0+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
    "Blackwell+Tegra": "11.0",
}

Target = tuple[int, bool]  # a compute capability, as 86 for 8.6, and whether it is built with PTX


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    include: Path
    lib: Path

    def gencode_flags(self) -> list[str]:
        listed = _output([str(self.nvcc), "--list-gpu-code"])
        known = sorted({int(arch) for arch in re.findall(r"sm_(\d+)", listed)})
        if arch_list := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
            targets = _parse(arch_list)
        else:
            targets = self._default_targets(known)
        for arch, _ in targets:
            if arch not in known:
                raise SystemExit(
                    f"TORCH_CUDA_ARCH_LIST has {_dotted(arch)}, which {self.nvcc} does not know; "
                    f"it builds for {', '.join(_dotted(a) for a in known if a >= OLDEST_ARCH)}"
                )
        return sorted({flag for target in targets for flag in _flags(*target)})

    def _default_targets(self, known: list[int]) -> list[Target]:
        """This machine's GPUs or, with none that can be used, every generation."""
        generations = [arch for arch in DEFAULT_ARCHS if arch in known]
        if not generations:
            raise SystemExit(f"{self.nvcc} --list-gpu-code fails, or has no GPU from 7.5 up")
        targets = []
        for arch in _local_archs():
            gpu = (
                f"torchqkern: this machine's GPU of compute capability {_dotted(arch)} is left out"
            )
            if arch < OLDEST_ARCH:
                _tell(f"{gpu}: the kernels need {_dotted(OLDEST_ARCH)}")
            elif arch not in known:
                older = max(each for each in generations if each < arch)
                _tell(
                    f"{gpu}: {self.nvcc} does not know it. It will run the code for "
                    f"{_dotted(older)}, which its driver may first have to compile; a newer CUDA "
                    "toolkit gives it code of its own"
                )
                targets.append((older, True))
            else:
                targets.append((arch, False))
        return targets or [(arch, arch == generations[-1]) for arch in generations]


def _tell(message: str) -> None:
    print(message, file=sys.stderr)


def _dotted(arch: int) -> str:
    return f"{arch // 10}.{arch % 10}"


def _parse(arch_list: str) -> list[Target]:
    """A list written as torch takes it, such as "8.0;9.0+PTX"."""
    targets = []
    for entry in re.split(r"[;,\s]+", arch_list.strip(";, ")):
        name = entry.removesuffix("+PTX")
        match = re.fullmatch(r"(\d+)\.(\d)[af]?", name)
        if name in NAMED_ARCHS:
            found = _parse(NAMED_ARCHS[name])
        elif match and int(match[1] + match[2]) >= OLDEST_ARCH:
            found = [(int(match[1] + match[2]), False)]
        else:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; accepted are compute capabilities from 7.5 "
                f"up, such as '8.0;9.0+PTX', and the names {', '.join(NAMED_ARCHS)}"
            )
        targets += [*found, (found[-1][0], name != entry)]
    return targets


def _flags(arch: int, with_ptx: bool) -> list[str]:
    code = "90a" if arch == 90 else arch  # wgmma exists only in sm_90a, whose PTX suits no other
    ptx = f"-gencode=arch=compute_{arch},code=compute_{arch}"
    return [f"-gencode=arch=compute_{code},code=sm_{code}", *[ptx] * with_ptx]


def _output(command: list[str]) -> str:
    """What the command prints; nothing if it is missing or fails."""
    if shutil.which(command[0]) is None:
        return ""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr if done.returncode == 0 else ""


def _local_archs() -> list[int]:
    listed = _output(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    return sorted({int("".join(parts)) for parts in re.findall(r"(?m)^(\d+)\.(\d)$", listed)})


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
    _tell(f"torchqkern: {found}, so this build is for CPU alone")
    return None
