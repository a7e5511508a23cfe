"""The rows of a `bench` report. Their keys are llama-bench's, wherever it has them."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

Row = Mapping[str, Any]

# What a test may vary, and the title of its column.
SETTINGS = {
    "model_filename": "model",
    "format": "format",
    "device": "device",
    "cpu_moe": "cpu_moe",
    "dtype": "dtype",
    "type_k": "type_k",
    "type_v": "type_v",
    "n_ubatch": "n_ubatch",
    "optimize": "optimize",
    "n_threads": "threads",
}


def setting(row: Row, key: str) -> str:
    value = str(row.get(key, ""))
    return PurePath(value).name or value if key == "model_filename" else value


def test_name(row: Row) -> str:
    parts = [f"{name}{row[key]}" for name, key in (("pp", "n_prompt"), ("tg", "n_gen")) if row[key]]
    depth = f" @ d{row['n_depth']}" if row.get("n_depth") else ""
    return "+".join(parts) + depth + (f" x {row['n_parallel']}" if row.get("n_parallel") else "")


def speed(row: Row) -> str:
    return f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"
