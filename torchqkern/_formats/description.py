"""What a file of ggml/ says of its format. docs/formats.md has the recipe for a new one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

BACKENDS = ("cpu", "cuda", "mps")
LARGEST_HALF = 65504.0
LARGEST_FLOAT = (2 - 2**-23) * 2.0**127


@dataclass(frozen=True, eq=False)
class Table:
    """What codes stand for: an int8 each or, in a codebook, a row of them.

    Kernels know it as the array `tq::{name}`.
    """

    name: str
    entries: Sequence[int] | Sequence[Sequence[int]]


class Exponent(NamedTuple):
    """The exponent of a floating-point scale in a block."""

    bits: Sequence[int]  # their places in the block, the lowest first

    @property
    def bias(self) -> int:
        return 2 ** (len(self.bits) - 1) - 1


def halves(*offsets: int) -> tuple[Exponent, ...]:
    """The exponents of FP16 scales that begin at these bytes."""
    return tuple(Exponent(range(8 * offset + 10, 8 * offset + 15)) for offset in offsets)


class Sweep(NamedTuple):
    """`points` evenly spaced numbers."""

    first: float = 0
    spacing: float = 0
    points: int = 0


@dataclass(frozen=True)
class Encoder:
    """The numbers of the search in csrc/formats/search.h, which every back end runs.

    Without an offset, it starts with a group's largest weight at each level of `below` and
    `above`. With one, it starts with the ends of the levels inside the group's extremes by each
    pair of `insets`.
    """

    max_weight: float  # the largest magnitude that the scales reach, whatever its sign
    levels: range | Table | None = None  # by code; None for an encoder that does not search
    below: Sweep = field(default_factory=Sweep)
    above: Sweep = field(default_factory=Sweep)
    insets: Sweep = field(default_factory=Sweep)


@dataclass(frozen=True, kw_only=True)
class Description:
    block: int  # weights in a block; 1 for FPx
    block_bits: int  # bits in a block; for FPx, in a code
    number: int | None = None  # in GGML's `enum ggml_type`
    exponents: tuple[Exponent, ...] = ()  # of all its floating-point scales
    tables: tuple[Table, ...] = ()
    fallback: str | None = None  # what takes its place when a row is no multiple of `block`
    encoder: Encoder | None = None
    backends: tuple[str, ...] = BACKENDS  # each has the file csrc/{backend}/formats/{name}.h
    # Whether a KV cache can hold it. Every back end then reads and writes 32 numbers as
    # | FP16 scale | FP16 offset, if any | 32 fifth bits, if any | 32 nibbles or signed bytes |
    kv: bool = False
    cuda_tile_padding: int = 0  # the bytes that a CUDA tile has beyond its canonical size
