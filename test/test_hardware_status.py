"""tq.info() and the manual say the same of what has run on which hardware."""

from pathlib import Path

import torchqkern as tq
from torchqkern._info import CHECKED_ON

ROWS = [(entry, *row) for entry, parts in CHECKED_ON.items() for row in parts.items()]


def test_info_has_every_row():
    about = tq.info()
    for entry, part, status in ROWS:
        assert f"{part}: {status}" in about[entry]["checked_on"]


def test_the_manual_has_the_same_table():
    table = "| back end | part | what has run |\n|---|---|---|\n"
    table += "".join(f"| `{entry}` | {part} | {status} |\n" for entry, part, status in ROWS)
    page = (Path(__file__).parent.parent / "docs/install.md").read_text("utf-8")
    assert f"{table}\n" in page, f"docs/install.md must hold:\n{table}"
