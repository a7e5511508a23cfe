"""The folder that `quantize` writes: it may hold nothing but an earlier run's files, unchanged.

Those can be made again. A model that was saved or edited there, or an adapter, cannot. So each run
lists its files with their digests, for the next to check. A GGUF file never replaces another.
"""

import hashlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from torchqkern.nn._staging import staged

_LIST = ".torchqkern-files.json"
# Left by file managers and file systems, and by a run that was killed.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", ".saving-")


def _digest(path: Path) -> str | None:
    """Of a file, or of a folder with all in it. Nothing else has one."""
    digest = hashlib.sha256()
    if path.is_symlink() or not (path.is_dir() or path.is_file()):
        return None
    if path.is_dir():
        digest.update(json.dumps([(p.name, _digest(p)) for p in sorted(path.iterdir())]).encode())
    else:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def new_file(name: str) -> Path:
    """Asked before the work, and again before the file is written."""
    if find_spec("gguf") is None:
        raise ImportError("writing a GGUF file needs the gguf package: pip install gguf")
    from torchqkern._gguf.writing import check_target

    if os.path.lexists(path := check_target(name)):
        raise FileExistsError(f"{path} exists; remove it, or choose another name")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written, since {path.parent} is read-only")
    return path


def earlier_files(folder: Path) -> list[str]:
    """The names of what the new model replaces. Raises if the folder has anything else."""
    place = folder.resolve()  # "new/../old" leads nowhere until "new" is made
    paths = sorted(place.iterdir()) if place.is_dir() else []
    names = [path.name for path in paths if not path.name.startswith((*_LITTER, _LIST))]
    try:
        listed = dict(json.loads((place / _LIST).read_bytes()))
    except (OSError, ValueError, TypeError):
        listed = {}
    advice = "choose a new or empty folder"
    for name in names:
        if not listed.get(name):
            raise FileExistsError(f"{folder} holds {name}, which quantize did not write; {advice}")
    for name in names:
        if listed[name] != _digest(place / name):
            raise FileExistsError(f"{folder / name} has changed since quantize wrote it; {advice}")
    return names


@contextmanager
def unwinding_when_terminated() -> Iterator[None]:
    """These signals would end Python at once, and leave gigabytes in a hidden folder."""
    is_main = threading.current_thread() is threading.main_thread()
    signals = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) is signal.SIG_DFL]
    for number in signals * is_main:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in signals * is_main:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def replacing(folder: Path, earlier: list[str]) -> Iterator[Path]:
    """Gives an empty folder, whose files take the place of `earlier` if the block ends well."""
    with unwinding_when_terminated(), staged(folder, earlier) as new:
        yield new
        digests = {path.name: _digest(path) for path in sorted(new.iterdir())}
        (new / _LIST).write_text(json.dumps(digests, indent=2) + "\n")
        if earlier_files(folder) != earlier:
            raise FileExistsError(f"{folder} changed while the model was being quantized")
