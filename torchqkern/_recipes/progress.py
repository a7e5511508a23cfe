"""A progress bar over a model's weights."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_LEAST_WEIGHTS = 1 << 24  # fewer take about a second


@contextmanager
def progress(description: str, weights: int) -> Iterator[Callable[[int], object]]:
    """Gives the function that counts. transformers' switch for bars applies, if it is imported."""
    if weights < _LEAST_WEIGHTS or find_spec("tqdm") is None:
        yield lambda _: None
        return
    from tqdm.auto import tqdm

    make = getattr(sys.modules.get("transformers.utils.logging"), "tqdm", tqdm)
    with make(desc=description, total=weights, unit=" weights", unit_scale=True) as bar:
        yield bar.update
