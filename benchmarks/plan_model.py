"""Holds the CUDA matmul planner's model against measured times, and fits its constants to them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torchqkern._backends.cuda.hooks import Hooks

# A row of benchmarks/cuda_plans.py: `job` is (format, rows, columns, tokens), and `plans` lists
# (tiling, splits, microseconds).
Row = Mapping[str, Any]


def _estimates(hooks: Hooks, row: Row, costs: Mapping[str, float]) -> list[float]:
    values = list(costs.values())
    return [hooks.estimate(0, row["job"], plan[:2], values) for plan in row["plans"]]


def losses(hooks: Hooks, rows: Sequence[Row], costs: Mapping[str, float]) -> list[float]:
    """For each row, the share of time that the model's choice loses against the fastest plan."""
    found = []
    for row in rows:
        times = [plan[2] for plan in row["plans"]]
        found.append(
            min(zip(_estimates(hooks, row, costs), times, strict=True))[1] / min(times) - 1
        )
    return found


def misfit(hooks: Hooks, rows: Sequence[Row], costs: Mapping[str, float]) -> float:
    """The spread of log(time / estimate) within a row, since only their ranking counts."""
    squares = []
    for row in rows:
        pairs = zip(row["plans"], _estimates(hooks, row, costs), strict=True)
        errors = [math.log(plan[2] / estimate) for plan, estimate in pairs]
        squares += [(error - sum(errors) / len(errors)) ** 2 for error in errors]
    return math.sqrt(sum(squares) / len(squares))


def fit(hooks: Hooks, rows: Sequence[Row]) -> dict[str, float]:
    """From the built-in constants, one at a time, in ever smaller steps."""
    costs = hooks.costs()
    least = misfit(hooks, rows, costs)
    for step in (2, 2, 1.4, 1.4, 1.4, 1.2, 1.2, 1.2, 1.05, 1.05, 1.05):
        for name in costs:
            for factor in (step, 1 / step):
                trial = costs | {name: costs[name] * factor}
                if (error := misfit(hooks, rows, trial)) < least:
                    costs, least = trial, error
                    break
    return costs
