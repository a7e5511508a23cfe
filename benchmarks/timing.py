"""Times contenders in alternation, so that a busy or throttled moment falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

# Calls that do the same work, each on its own copy of the weights.
Calls = Sequence[Callable[[], object]]

MIN_ROUNDS = 5
SLOW_ROUNDS, SLOW_SECONDS = 3, 12  # fewer will do, once they have taken this long
SAMPLE_SECONDS = 0.005


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median for one call
    spread: float  # the interquartile range over the median

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, (high - low) / median)


def check(name: str, result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """Stops the run if the relative L2 error of a contender's result is above `tolerance`."""
    error = ((result.float() - expected).norm() / expected.norm()).item()
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong: relative error {error:.3g}, above {tolerance}")


def _goes_on(rounds: int, elapsed: float, seconds: float) -> bool:
    return elapsed < seconds or rounds < (MIN_ROUNDS if elapsed < SLOW_SECONDS else SLOW_ROUNDS)


def race(contenders: Mapping[str, Calls], seconds: float) -> dict[str, Timing]:
    """Takes one sample of each contender a round, for `seconds` and a least number of rounds.

    A sample makes the contender's next calls for about SAMPLE_SECONDS, and no call twice: weights
    are read again only after all the other contenders have been through the cache.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    made = dict.fromkeys(contenders, 0)
    order = list(contenders)
    began = time.perf_counter()
    while _goes_on(len(samples[order[0]]), time.perf_counter() - began, seconds):
        for name in order:
            calls, count, elapsed = contenders[name], 0, 0.0
            start = time.perf_counter()
            while count < len(calls) and elapsed < SAMPLE_SECONDS:
                calls[(made[name] + count) % len(calls)]()
                count += 1
                elapsed = time.perf_counter() - start
            made[name] += count
            samples[name].append(elapsed / count)
    return {name: Timing.of(values) for name, values in samples.items()}
