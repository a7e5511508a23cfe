"""The tables of weight and KV formats; csrc/formats/formats.h is their C++ side."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    name: str
    block: int  # weights in a block; 1 for FPx
    block_bits: int  # bits in a block; for FPx, in a code
    exponent_bits: int = 0  # FPx only
    mantissa_bits: int = 0  # FPx only
    fallback: str | None = None  # what llama.cpp takes when a row is no multiple of `block`

    @property
    def is_fpx(self) -> bool:
        return self.exponent_bits > 0

    def fits(self, in_features: int) -> bool:
        return in_features % self.block == 0

    def row_bytes(self, in_features: int) -> int:
        """The size of a row in the canonical layout."""
        return (in_features // self.block * self.block_bits + 7) // 8

    def scale_count(self, out_features: int) -> int:
        """GGML formats keep their scales inside the blocks."""
        return out_features if self.is_fpx else 0

    def check_fits(self, in_features: int) -> None:
        if not self.fits(in_features):
            others = ", ".join(name for name in GGML if _TABLE[name].fits(in_features))
            raise ValueError(
                f"{self.name} needs in_features to be a multiple of {self.block}, got "
                f"{in_features}; {others + ' and ' if others else 'only '}the FPx formats, such as "
                "fp6, fit"
            )


_GGML = [
    Format("q4_0", 32, 8 * 18),
    Format("q4_1", 32, 8 * 20),
    Format("q5_0", 32, 8 * 22),
    Format("q5_1", 32, 8 * 24),
    Format("q8_0", 32, 8 * 34),
    Format("iq4_nl", 32, 8 * 18),
    Format("mxfp4", 32, 8 * 17),
    Format("q2_k", 256, 8 * 84, fallback="iq4_nl"),
    Format("q3_k", 256, 8 * 110, fallback="iq4_nl"),
    Format("q4_k", 256, 8 * 144, fallback="q5_0"),
    Format("q5_k", 256, 8 * 176, fallback="q5_1"),
    Format("q6_k", 256, 8 * 210, fallback="q8_0"),
    Format("iq4_xs", 256, 8 * 136, fallback="iq4_nl"),
]
_FPX = [
    Format(f"fp{bits}_e{e}m{bits - 1 - e}", 1, bits, e, bits - 1 - e)
    for bits in range(3, 8)
    for e in range(1, min(bits, 5))
]
_TABLE = {format.name: format for format in _GGML + _FPX}

GGML = tuple(format.name for format in _GGML)
FPX = tuple(format.name for format in _FPX)
ALIASES = {"fp6": "fp6_e3m2", "fp5": "fp5_e2m2", "fp4": "fp4_e2m1"}


def lookup(name: str) -> Format:
    """The format with this name or alias, in any case."""
    if not isinstance(name, str):
        raise TypeError(f"format must be a string such as 'q4_k', got {type(name).__name__}")
    lower = name.lower()
    format = _TABLE.get(ALIASES.get(lower, lower))
    if format is None:
        raise ValueError(
            f"format must be one of {', '.join([*GGML, *ALIASES])}, or fp{{1+e+m}}_e{{e}}m{{m}} "
            f"with 3 to 7 bits and e from 1 to 4; got {name!r}"
        )
    return format


# The formats of a KV cache, with their numbers in GGML's `enum ggml_type`.
KV_NUMBERS = {
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "q8_0": 8,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "iq4_nl": 20,
}
KV = tuple(KV_NUMBERS)
KV_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
KV_BLOCK = 32
KV_BLOCK_BYTES = {name: _TABLE[name].row_bytes(KV_BLOCK) for name in KV if name not in KV_DTYPES}
MAX_HEAD_DIM = 576


def kv_name(format: str | int, argument: str) -> str:
    """The canonical name of a KV format, given its name in any case or its GGML type number."""
    if isinstance(format, str) and format.lower() in KV_NUMBERS:
        return format.lower()
    is_number = isinstance(format, int) and not isinstance(format, bool)
    for name, number in KV_NUMBERS.items():
        if is_number and format == number:
            return name
    choices = ", ".join(f"{name} ({number})" for name, number in KV_NUMBERS.items())
    hint = ""
    if is_number and format in (4, 5, 16, 32):
        meant = {4: "q4_0", 5: "q5_0", 16: "f16", 32: "f32"}[int(format)]
        hint = f", which is no count of bits: for {format} bits, write {meant!r}"
    raise (ValueError if is_number or isinstance(format, str) else TypeError)(
        f"{argument} must be one of these names or GGML type numbers: {choices}; "
        f"got {format!r}{hint}"
    )
