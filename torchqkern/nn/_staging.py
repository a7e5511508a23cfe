"""Writes a model's folder so that a failure leaves the previous one whole."""

import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_WEIGHTS = re.compile(r"(.+?)(?:-\d{5}-of-\d{5})?\.safetensors(?:\.index(.*)\.json)?")
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _family(name: str) -> str:
    """One name for the single file, the shards and the index of a checkpoint."""
    match = _WEIGHTS.fullmatch(name)
    return f"{match[1]}{match[2] or ''}.safetensors" if match else name


def _config_last(folder: Path) -> list[str]:
    return sorted(os.listdir(folder), key=lambda name: (name == "config.json", name))


@contextmanager
def _signals_held() -> Iterator[None]:
    """Ctrl-C, `kill` and a closed terminal take effect when the block ends."""
    with ExitStack() as stack:
        arrived: list[int] = []
        stack.callback(lambda: list(map(signal.raise_signal, arrived)))
        if threading.current_thread() is threading.main_thread():  # no other can set a handler
            for number in (n for n in _ENDING if signal.getsignal(n) is not None):
                previous = signal.signal(number, lambda number, _: arrived.append(number))
                stack.callback(signal.signal, number, previous)
        yield


def _swap(new: Path, folder: Path, old: Path, stale: Collection[str]) -> None:
    """Moves what `new` supersedes from `folder` to `old`, and then `new`'s files into `folder`.
    Last, it removes the scratch folder that holds the two.

    config.json leaves first and arrives last, so that a mixture of the two never loads. In between,
    `new` is renamed, which tells whoever finds the remains which way to move the files.
    """
    names = _config_last(new)
    families = set(map(_family, [*names, *stale]))
    superseded = [name for name in reversed(_config_last(folder)) if _family(name) in families]
    moves = [(folder / name, old / name) for name in superseded]
    arriving = new.with_name("arriving")
    moves += [(new, arriving), *((arriving / name, folder / name) for name in names)]
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
    shutil.rmtree(old.parent)


@contextmanager
def staged(folder: str | os.PathLike[str], stale: Collection[str] = ()) -> Iterator[Path]:
    """Gives an empty folder, whose files move into `folder` if the block ends without an error.

    The files named in `stale` then leave `folder`, even if nothing takes their place.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"a model is saved in a folder, and {folder} is a file")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        with _signals_held():
            _swap(new, folder, old, stale)
        is_new = False  # it stays even if empty, since another rank may be about to write there
    finally:
        shutil.rmtree(new, ignore_errors=True)
        # Only if empty: should undoing the moves fail too, `old` has the previous files.
        for leftover in [old, scratch] + [folder] * is_new:
            with suppress(OSError):
                leftover.rmdir()
