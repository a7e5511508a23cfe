"""Writes the descriptions as source text, which the build includes and Metal compiles.

Each GGML format becomes a struct `tq::Described<FormatId::name>`, and each table or codebook an
array.
"""

from collections.abc import Iterable, Iterator, Sequence

from .description import Codebook, Encoder, Sweep, Table
from .table import ENCODED, FORMATS, FPX, GGML, KV_BLOCK, KV_BLOCKS, MAX_HEAD_DIM, Format

_PREAMBLE = ["// Written by torchqkern/_formats/source.py.", "#pragma once"]


def _braces(values: Iterable[int | str | Sequence[int]]) -> str:
    items = (str(v) if isinstance(v, int | str) else _braces(v) for v in values)
    return f"{{{', '.join(items)}}}"


def _array(rows: Sequence[int] | Sequence[Sequence[int]]) -> str:
    """What follows an array's name."""
    width = "" if isinstance(rows[0], int) else f"[{len(rows[0])}]"
    return f"[{len(rows)}]{width} = {_braces(rows)}"


def _words(codebook: Codebook) -> list[int]:
    return [sum(d << k % 4 * 8 + k // 4 * 4 for k, d in enumerate(row)) for row in codebook.rows]


def _float(value: float) -> str:
    return f"{float(value)!r}f"


def _sweep(sweep: Sweep) -> str:
    return _braces([_float(sweep.first), _float(sweep.spacing), sweep.points])


def _search(encoder: Encoder, member: str) -> Iterator[str]:
    if (levels := encoder.levels) is None:
        return
    ordered = levels.entries if isinstance(levels, Table) else levels
    level = f"{levels.name}[code]" if isinstance(levels, Table) else "kLow + code"
    starts = _braces(map(_sweep, [encoder.below, encoder.above, encoder.insets]))
    yield f"{member} int kLow = {ordered[0]}, kHigh = {ordered[-1]}, kLevels = {len(ordered)};"
    yield f"{member} bool kHasTable = {str(isinstance(levels, Table)).lower()};"
    yield f"{member} bool kHasOffset = {str(encoder.insets.points > 0).lower()};"
    yield f"static constexpr int level(int code) {{ return {level}; }}"
    yield f"static constexpr Starts starts() {{ return {starts}; }}"


def _members(format: Format, member: str) -> Iterator[str]:
    yield f"{member} FormatId kId = FormatId::{format.name};"
    yield f"{member} int kBlock = {format.block}, kBytes = {format.row_bytes(format.block)};"
    if format.exponents:
        yield f"{member} int kExponentBits{_array([e.bits for e in format.exponents])};"
    yield f"{member} bool kHasRowScales = {str(format.has_row_scales).lower()};"
    yield f"{member} int kCudaTilePadding = {format.cuda_tile_padding};"
    max_weight = format.encoder.max_weight if format.encoder else 0
    yield f"{member} float kMaxWeight = {_float(max_weight)};"
    if format.encoder:
        yield from _search(format.encoder, member)
    if format.kv:
        yield f"{member} int kFifthBitsAt = kHasOffset ? 4 : 2;"
        yield f"{member} int kCodeBits = (kBytes - kFifthBitsAt) / 4;"
        yield f"{member} int kCodesAt = kFifthBitsAt + (kCodeBits == 5 ? 4 : 0);"


def _described(names: Sequence[str], variable: str, member: str) -> Iterator[str]:
    """`variable` and `member` declare a constant outside a struct and within one."""
    formats = [FORMATS[name] for name in names]
    yield from ['#include "formats/starts.h"', "namespace tq {"]
    yield f"enum class FormatId {_braces(FORMATS)};"
    for table in dict.fromkeys(table for format in formats for table in format.tables):
        yield f"alignas(16) {variable} signed char {table.name}{_array(table.entries)};"
    for book in dict.fromkeys(format.codebook for format in formats if format.codebook):
        yield f"alignas(64) {variable} unsigned {book.name}{_array(_words(book))};"
    yield "template <FormatId Id> struct Described;"
    for format in formats:
        yield f"template <> struct Described<FormatId::{format.name}> {{"
        yield from (f"  {line}" for line in _members(format, member))
        yield "};"
    yield "}  // namespace tq"


def _each(kind: str, rows: Iterable[str]) -> str:
    return f"#define TQ_{kind}_FORMATS(X) " + " ".join(f"X({row})" for row in rows)


def _table_header() -> Iterator[str]:
    yield from _described(GGML, "inline constexpr", "static constexpr")
    limits = f"kKvBlock = {KV_BLOCK}, kMaxHeadDim = {MAX_HEAD_DIM}"
    yield f"namespace tq {{ inline constexpr int {limits}; }}"
    yield _each("GGML", GGML)
    yield _each("ENCODED", (name for name in GGML if name in ENCODED))
    yield _each("KV_BLOCK", KV_BLOCKS)
    yield _each(
        "FPX", (f"{n}, {FORMATS[n].exponent_bits}, {FORMATS[n].mantissa_bits}" for n in FPX)
    )
    for backend in ("cpu", "cuda"):
        yield _each(backend.upper(), ggml_on(backend))
    yield _each("CPU_READ_ONLY", (name for name in ggml_on("cpu") if name not in ENCODED))


def ggml_on(backend: str) -> list[str]:
    return [name for name in GGML if backend in FORMATS[name].backends]


def headers() -> dict[str, str]:
    """The table of formats, and for the CPU and CUDA a header that includes each one's file."""
    texts = {"generated/formats.h": list(_table_header())}
    for backend in ("cpu", "cuda"):
        includes = [f'#include "{backend}/formats/{name}.h"' for name in ggml_on(backend)]
        texts[f"generated/{backend}_formats.h"] = includes
    return {path: "\n".join([*_PREAMBLE, *lines, ""]) for path, lines in texts.items()}


def metal_header(names: Sequence[str]) -> str:
    """generated/formats.h for one shader: only the GGML formats that it uses, with their files."""
    lines = _described(names, "constant constexpr", "static constant constexpr")
    return "\n".join([*_PREAMBLE, *lines, *(f'#include "formats/{name}.h"' for name in names), ""])
