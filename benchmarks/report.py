"""Prints a benchmark's rows as a Markdown table while it runs, and keeps them as JSON."""

import json
from collections.abc import Mapping
from pathlib import Path


class Report:
    """`columns` maps each printed key of a row to its format spec; the JSON has every key.

    The file is rewritten after each row, so that an interrupted run keeps what it measured.
    """

    def __init__(
        self, setting: Mapping[str, object], columns: Mapping[str, str], path: Path | None = None
    ) -> None:
        self._setting, self._columns, self._path = setting, columns, path
        self.rows: list[Mapping[str, object]] = []
        self._save()
        print(", ".join(f"{key}: {value}" for key, value in setting.items()), end="\n\n")
        self._print({key: key for key in columns})
        self._print({key: "-" * (self._width(key) - 1) + ":" for key in columns})

    def add(self, row: Mapping[str, object]) -> None:
        self.rows.append(row)
        self._print({k: format(row[k], spec) for k, spec in self._columns.items() if k in row})
        self._save()

    def _width(self, key: str) -> int:
        spec = self._columns[key]
        return int(spec) if spec.isdigit() else max(len(key), 7 if spec else 10)

    def _print(self, cells: Mapping[str, str]) -> None:
        padded = (cells.get(key, "").rjust(self._width(key)) for key in self._columns)
        print("| " + " | ".join(padded) + " |", flush=True)

    def _save(self) -> None:
        if self._path is not None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            content = {"setting": self._setting, "rows": self.rows}
            self._path.write_text(json.dumps(content, indent=1) + "\n")
