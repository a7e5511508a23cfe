"""A progress bar while a large GGUF file is read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from transformers.utils import logging

from torchqkern._gguf import GgufFile

_LEAST_BYTES = 256 << 20  # a smaller file loads in about a second


@contextmanager
def reading_bar(file: GgufFile, tensors: Iterable[str]) -> Iterator[None]:
    """Counts each of `tensors` when it is first read. transformers' switch for bars applies."""
    unread = {name: file.tensors[name].nbytes for name in tensors}
    if (total := sum(unread.values())) < _LEAST_BYTES:
        yield
        return
    with logging.tqdm(desc="Loading weights", total=total, unit="B", unit_scale=True) as bar:
        file.on_read = lambda name: bar.update(unread.pop(name, 0))
        try:
            yield
        finally:
            file.on_read = None
