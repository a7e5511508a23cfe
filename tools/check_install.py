"""Builds the sdist and the wheel into dist/, installs them as users would, and runs each.

An install goes into an empty environment outside the checkout, which borrows torch and the other
packages from this interpreter. ccache, where there is one, spares compiling the same code again.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from email import message_from_bytes
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
WAYS = {
    "wheel": "the wheel",
    "sdist": "the sdist",
    "git": "a git URL of the last commit",
    "isolated": "the sdist, built in pip's own environment, for which it downloads a second torch",
}


def output(*command: str | Path, cwd: Path = ROOT) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{done.stdout}{done.stderr}\nfailed: {' '.join(map(str, command))}")
    return done.stdout.strip()


def tracked(*paths: str) -> set[str]:
    return set(output("git", "ls-files", *paths).splitlines())


def refuse(problem: str, names: Iterable[str]) -> None:
    if names := sorted(names):
        raise SystemExit(f"{problem}: {', '.join(names)}")


def build() -> tuple[Path, Path]:
    """In the checkout, so that the wheel takes what is already compiled."""
    # setuptools would pack whatever an earlier build left in these.
    for stale in [DIST, *ROOT.glob("build/lib.*"), *ROOT.glob("build/bdist.*")]:
        shutil.rmtree(stale, ignore_errors=True)
    output(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--wheel")
    (sdist,), (wheel,) = DIST.glob("*.tar.gz"), DIST.glob("*.whl")
    return sdist, wheel


def check_sdist(sdist: Path) -> None:
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    refuse("the sdist lacks", tracked(":!.*") - held)
    refuse(
        "the sdist holds compiled files", (name for name in held if name.endswith((".so", ".o")))
    )


def check_wheel(wheel: Path) -> None:
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    if sys.platform == "linux" and not wheel.name.endswith(f"-cp310-abi3-{platform}.whl"):
        raise SystemExit(f"{wheel.name} must be tagged for every Python from 3.10, on {platform}")
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
        (path,) = (name for name in held if name.endswith(".dist-info/METADATA"))
        metadata = message_from_bytes(archive.read(path))
    package = tracked("torchqkern")
    shaders = {
        "torchqkern/_backends/mps/shaders/" + name.removeprefix("csrc/").removeprefix("mps/")
        for name in tracked("csrc/mps") | tracked("csrc/formats")
    }
    refuse("the wheel lacks", (package | shaders) - held)
    refuse("the wheel has untracked modules", {n for n in held if n.endswith(".py")} - package)
    fields = {"Summary", "Requires-Python", "Requires-Dist", "License-Expression", "License-File"}
    refuse("the wheel's metadata lacks", fields - set(metadata.keys()))


def site_packages(python: str | Path) -> Path:
    return Path(output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))


def with_torch(version: str, folder: Path) -> Path:
    """The site-packages of an environment that has this torch. It is kept for the next run."""
    home = folder / f"torch-{version}"
    if not home.exists():
        output(sys.executable, "-m", "venv", home)
    output(home / "bin/python", "-m", "pip", "install", f"torch=={version}")
    return site_packages(home / "bin/python")


def install_and_run(home: Path, pip_arguments: list[str | Path], first: list[Path]) -> str:
    """The packages in the folders `first` hide this interpreter's."""
    python = home / "bin/python"
    output(sys.executable, "-m", "venv", "--without-pip", home)
    borrowed = [*first, site_packages(sys.executable)]
    (site_packages(python) / "borrowed.pth").write_text("\n".join(map(str, borrowed)))
    pip = ["-m", "pip", "install", "--no-deps", "--ignore-installed", "--no-cache-dir"]
    output(python, *pip, *pip_arguments, cwd=home)
    output(home / "bin/torchqkern", "info", cwd=home)
    return output(python, "-I", ROOT / "tools/installed_job.py", ROOT / "test/data", cwd=home)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ways",
        nargs="*",
        choices=WAYS,
        default=["wheel", "sdist", "git"],
        help="; ".join(f"{way}: {what}" for way, what in WAYS.items()),
    )
    parser.add_argument(
        "--torch", nargs="+", default=[], metavar="VERSION", help="also run the wheel on these"
    )
    parser.add_argument(
        "--torch-folder", type=Path, default=ROOT / "build", help="where those are installed"
    )
    args = parser.parse_args()
    os.environ.pop("PYTHONPATH", None)  # or the checkout would be imported

    sdist, wheel = build()
    check_sdist(sdist)
    check_wheel(wheel)
    print(f"built {sdist.name} and {wheel.name}", flush=True)

    url = f"git+{ROOT.as_uri()}@{output('git', 'rev-parse', 'HEAD')}"
    arguments: dict[str, list[str | Path]] = {
        "wheel": [wheel],
        "sdist": ["--no-build-isolation", sdist],
        "git": ["--no-build-isolation", url],
        "isolated": [sdist],
    }
    with tempfile.TemporaryDirectory() as scratch:
        # pip builds under TMPDIR, and ccache then sees the same relative paths each time.
        os.environ.update(TMPDIR=scratch, CCACHE_BASEDIR=scratch, CCACHE_NOHASHDIR="1")
        if shutil.which("ccache"):
            os.environ.setdefault("CXX", "ccache c++")
        for way in args.ways:
            print(f"{way}: {install_and_run(Path(scratch, way), arguments[way], [])}", flush=True)
        for version in args.torch:
            packages = with_torch(version, args.torch_folder.resolve())
            result = install_and_run(Path(scratch, version), [wheel], [packages])
            if f"torch {version}" not in result:
                raise SystemExit(f"the wheel was to run on torch {version}: {result}")
            print(f"wheel: {result}", flush=True)


if __name__ == "__main__":
    main()
