"""Condenses the JSON of the linear or MoE benchmark: a row a format, the range over the shapes."""

import argparse
import json
from collections import defaultdict
from pathlib import Path


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--columns",
        nargs="+",
        required=True,
        metavar="KEY@TOKENS",
        help="such as 'of read@1' 'vs ggml@512'",
    )
    args = parser.parse_args(argv)

    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for file in args.files:
        for row in json.loads(file.read_text())["rows"]:
            for key, value in row.items():
                values[row["format"]][f"{key}@{row.get('M', row.get('tokens'))}"].append(value)
    for column in args.columns:
        if not any(column in found for found in values.values()):
            parser.error(f"no row has {column!r}")

    print("| format | " + " | ".join(args.columns) + " |\n|---|" + "--:|" * len(args.columns))
    for name, found in values.items():
        cells = []
        for column in args.columns:
            spec = ".0%" if column.startswith("of ") else ".2f"
            ends = [format(end(found[column]), spec) for end in (min, max) if found[column]]
            cells.append("-".join(dict.fromkeys(ends)))
        print(f"| `{name}` | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
