"""What the commands print beside their results: messages, progress bars and tables."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_LONGEST_REASON = 500
_WIDEST_CELL = 120
# Control characters but tab and line feed; those that reorder text; and bytes that are not text.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Spells out what a terminal would act on. All that a file or its name gave goes through it."""
    return _NOT_TEXT.sub(lambda match: ascii(match[0])[1:-1], text)


def line(text: str, longest: int = _LONGEST_REASON) -> str:
    return plain(" ".join(text[:longest].split())) + "..." * (len(text) > longest)


def note(message: str) -> None:
    """Prints one line to stderr, in place of any progress bar."""
    erase = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(f"{erase}torchqkern: {line(message, 2 * _LONGEST_REASON)}", file=sys.stderr, flush=True)


def reason(error: Exception) -> str:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    elif not isinstance(error, ValueError | OSError | ImportError) or not text:
        text = f"{type(error).__name__}: {text}".strip(": ")
    return line(text)


def progress(description: str, total: int, unit: str) -> Any:
    """A bar on stderr, if that is a terminal."""
    from tqdm import tqdm

    return tqdm(desc=description, total=total, unit=unit, leave=False, disable=None)


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    """A table whose columns are the rows' keys. Columns of numbers are aligned to the right."""
    columns = []
    for title in rows[0]:
        cells = [line(row[title], _WIDEST_CELL).replace("|", "\\|") for row in rows]
        width = max(3, *map(len, [title, *cells]))
        if all(re.match(r"\d|$", cell) for cell in cells):
            column = [cell.rjust(width) for cell in [title, "-" * (width - 1) + ":", *cells]]
        else:
            column = [cell.ljust(width) for cell in [title, "-" * width, *cells]]
        columns.append(column)
    lines: Iterable[Sequence[str]] = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.2f} MiB"
