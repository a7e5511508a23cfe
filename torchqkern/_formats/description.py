"""What a file of ggml/ says of its format. docs/developing.md has the recipe for a new one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

BACKENDS = ("cpu", "cuda", "mps")
LARGEST_HALF = 65504.0
LARGEST_FLOAT = (2 - 2**-23) * 2.0**127


@dataclass(frozen=True, eq=False)
class Table:
    """What codes stand for, an int8 each. Kernels know it as the array `tq::{name}`."""

    name: str
    entries: Sequence[int]


@dataclass(frozen=True, eq=False)
class Codebook:
    """The rows of `width` digits, each below `base`, that an index chooses among.

    Read as numbers, with the first digit lowest, the rows ascend. So a bit for each possible number
    says all: `members` is those bits in hexadecimal, with number 0 last.

    Kernels know it as the array `tq::{name}`, with a word for each row: byte k has digit k in its
    low nibble, and digit k + 4 in its high one.
    """

    name: str
    width: int
    base: int
    members: str

    @cached_property
    def rows(self) -> tuple[tuple[int, ...], ...]:
        bits = int("".join(self.members.split()), 16)
        numbers = (n for n in range(bits.bit_length()) if bits >> n & 1)
        return tuple(
            tuple(n // self.base**k % self.base for k in range(self.width)) for n in numbers
        )


def signed_levels(name: str, magnitudes: Sequence[int]) -> Table:
    """For codes that are a codebook's digit, with a sign in bit 3."""
    padded = [*magnitudes, *[0] * (8 - len(magnitudes))]
    return Table(name, (*padded, *(-level for level in padded)))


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
    group: int = 32  # weights that share a scale


@dataclass(frozen=True, kw_only=True)
class Description:
    block: int  # weights in a block; 1 for FPx
    block_bits: int  # bits in a block; for FPx, in a code
    number: int | None = None  # in GGML's `enum ggml_type`
    exponents: tuple[Exponent, ...] = ()  # of all its floating-point scales
    tables: tuple[Table, ...] = ()
    codebook: Codebook | None = None
    has_row_scales: bool = False  # an FP32 for each row, kept beside the blocks
    # Where several bytes mean the same: for each place in a block, the one that GGML writes for
    # each of the 256. CUDA keeps the meaning alone, and gives that one back.
    usual_bytes: tuple[tuple[int, ...], ...] = ()
    fallback: str | None = None  # what takes its place when a row is no multiple of `block`
    encoder: Encoder | None = None
    backends: tuple[str, ...] = BACKENDS  # each has the file csrc/{backend}/formats/{name}.h
    # Whether a KV cache can hold it. Every back end then reads and writes 32 numbers as
    # | FP16 scale | FP16 offset, if any | 32 fifth bits, if any | 32 nibbles or signed bytes |
    kv: bool = False
    cuda_tile_padding: int = 0  # the bytes that a CUDA tile has beyond its canonical size
