"""What the commands print beside their results: messages, progress bars and tables."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_LONGEST_REASON = 500


def note(message: str) -> None:
    """Prints one line to stderr, in place of any progress bar."""
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{erase}torchqkern: {' '.join(message.split())}", file=sys.stderr, flush=True)


def reason(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif not isinstance(error, ValueError | OSError | ImportError) or not text:
        text = f"{type(error).__name__}: {text}".strip(": ")
    return text if len(text) <= _LONGEST_REASON else text[:_LONGEST_REASON] + "..."


def progress(description: str, total: int, unit: str) -> Any:
    """A bar on stderr, if that is a terminal."""
    from tqdm import tqdm

    return tqdm(desc=description, total=total, unit=unit, leave=False, disable=None)


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    """A table whose columns are the rows' keys. Columns of numbers are aligned to the right."""
    columns = []
    for title in rows[0]:
        cells = [row[title].replace("|", "\\|") for row in rows]
        width = max(3, *map(len, [title, *cells]))
        if all(re.match(r"\d|$", cell) for cell in cells):
            column = [cell.rjust(width) for cell in [title, "-" * (width - 1) + ":", *cells]]
        else:
            column = [cell.ljust(width) for cell in [title, "-" * width, *cells]]
        columns.append(column)
    lines: Iterable[Sequence[str]] = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.2f} MiB"
