"""The folder that `quantize` writes: it may hold nothing but an earlier run's files, unchanged.

Those can be made again. A model that was saved or edited there, or an adapter, cannot. So each run
lists its files with their digests, for the next to check.
"""

import hashlib
import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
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


def earlier_files(folder: Path) -> list[str]:
    """The names of what the new model replaces. Raises if the folder has anything else."""
    if folder.suffix.lower() == ".gguf":
        raise ValueError(f"quantize writes a transformers folder, not a GGUF file such as {folder}")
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
def _unwinding_when_terminated() -> Iterator[None]:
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
    with _unwinding_when_terminated(), staged(folder, earlier) as new:
        yield new
        digests = {path.name: _digest(path) for path in sorted(new.iterdir())}
        (new / _LIST).write_text(json.dumps(digests, indent=2) + "\n")
        if earlier_files(folder) != earlier:
            raise FileExistsError(f"{folder} changed while the model was being quantized")
