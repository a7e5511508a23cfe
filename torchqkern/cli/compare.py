"""Show two JSON reports, of bench or llama-bench, side by side."""

import argparse
import json
import math
from collections import defaultdict
from itertools import product, zip_longest

from torchqkern.cli._console import markdown, plain
from torchqkern.cli._results import SETTINGS, Row, setting, speed, test_name
from torchqkern.cli._text import read_text

_NUMBERS = ("n_prompt", "n_gen", "n_depth", "n_parallel", "avg_ts", "stddev_ts")
_LONGEST_SETTING = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A.json", help="the baseline")
    parser.add_argument("b", metavar="B.json", help="the report whose speed-up is shown")


def _number(text: str) -> float:
    """Some tools write 512 back as 512.0, which must pair with it."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _read(path: str) -> list[Row]:
    wrong = f"{path} is not a report of `bench -o json`"
    try:
        rows = json.loads(read_text(path), parse_float=_number)
    except json.JSONDecodeError as error:
        raise ValueError(f"{wrong}: it is not JSON ({error})") from error
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f"{wrong}: it must be a list of tests")
    for index, row in enumerate(rows, 1):
        for key in _NUMBERS:
            value = row.get(key, 0 if key in ("n_depth", "n_parallel") else None)
            is_count = type(value) in (int, float) and 0 <= value < math.inf
            if not is_count or (key == "avg_ts" and value == 0):
                raise ValueError(f"{wrong}: the {key} of test {index} is {value!r:.40}")
        for key in SETTINGS:
            if len(str(row.get(key))) > _LONGEST_SETTING:
                raise ValueError(
                    f"{wrong}: the {key} of test {index} has over {_LONGEST_SETTING:,} characters"
                )
    return rows


def _pairs(a: list[Row], b: list[Row], keys: list[str]) -> list[tuple[Row | None, Row | None]]:
    """Rows of the same test that agree in `keys`, and the rest alone.

    One such row is paired with each of several. Several on both sides are paired in order.
    """
    groups: defaultdict[tuple[str, ...], tuple[list[Row], list[Row]]]
    groups = defaultdict(lambda: ([], []))
    for side, rows in enumerate((a, b)):
        for row in rows:
            identity = (test_name(row), *(setting(row, key) for key in keys))
            groups[identity][side].append(row)
    pairs: list[tuple[Row | None, Row | None]] = []
    for ones, others in groups.values():
        has_single = min(len(ones), len(others)) == 1
        pairs += product(ones, others) if has_single else zip_longest(ones, others)
    places = {id(row): place for place, row in enumerate(a + b)}
    return sorted(pairs, key=lambda pair: places[id(pair[0] or pair[1])])


def run(args: argparse.Namespace) -> int:
    a, b = _read(args.a), _read(args.b)
    values = {key: [{setting(row, key) for row in rows} for rows in (a, b)] for key in SETTINGS}
    # A setting in which the reports have nothing in common is what is being compared.
    pairs = _pairs(a, b, [key for key, (one, other) in values.items() if one & other])
    if not any(one and other for one, other in pairs):
        raise ValueError(f"{args.a} and {args.b} have no test in common")
    always = ("model_filename", "n_threads")
    shown = [key for key in values if key in always or len(set.union(*values[key]) - {""}) > 1]
    lines = []
    for one, other in pairs:
        rows = [row for row in (one, other) if row]
        line = {
            SETTINGS[key]: " / ".join(dict.fromkeys(filter(None, (setting(r, key) for r in rows))))
            for key in shown
        }
        line["test"] = test_name(rows[0])
        line["A t/s"], line["B t/s"] = (speed(row) if row else "" for row in (one, other))
        line["speed-up"] = f"{other['avg_ts'] / one['avg_ts']:.2f}x" if one and other else ""
        lines.append(line)
    print(plain(f"{markdown(lines)}\n\nA: {args.a}; B: {args.b}"))
    return 0
