"""Every weight format: those that ggml/ describes, and the FPx family."""

import importlib
import pkgutil
from dataclasses import dataclass

from . import ggml
from .description import BACKENDS, LARGEST_FLOAT, Description, Encoder

KV_BLOCK = 32
MAX_HEAD_DIM = 576
DEFAULT_KV = "q8_0"
ALIASES = {"fp6": "fp6_e3m2", "fp5": "fp5_e2m2", "fp4": "fp4_e2m1"}


@dataclass(frozen=True, kw_only=True)
class Format(Description):
    name: str
    exponent_bits: int = 0  # FPx only
    mantissa_bits: int = 0  # FPx only

    def __post_init__(self) -> None:
        if self.encoder and "cpu" not in self.backends:
            raise ValueError(f"{self.name}'s encoder belongs in its CPU file, and it has none")
        if self.kv and not (self.encoder and self.backends == BACKENDS and self.block == KV_BLOCK):
            raise ValueError(
                f"{self.name} needs an encoder, every back end and blocks of {KV_BLOCK} to be a KV "
                "format"
            )

    @property
    def is_fpx(self) -> bool:
        return self.exponent_bits > 0

    def fits(self, in_features: int) -> bool:
        return in_features % self.block == 0

    def row_bytes(self, in_features: int) -> int:
        """The size of a row in the canonical layout."""
        return (in_features // self.block * self.block_bits + 7) // 8

    def scale_count(self, out_features: int) -> int:
        return out_features if self.has_row_scales else 0

    def check_fits(self, in_features: int) -> None:
        if not self.fits(in_features):
            others = ", ".join(f.name for f in _GGML if f.encoder and f.fits(in_features))
            raise ValueError(
                f"{self.name} needs in_features to be a multiple of {self.block}, got "
                f"{in_features}; {others + ' and ' if others else 'only '}the FPx formats, such as "
                "fp6, fit"
            )

    def check_encoder(self) -> None:
        if not self.encoder:
            raise ValueError(
                f"{self.name} has no encoder, so it can only be read from existing blocks, such as "
                f"a GGUF file's; quantize to one of {', '.join(f.name for f in _GGML if f.encoder)}"
                ", or to an FPx format"
            )

    def check_backend(self, device_type: str) -> None:
        if device_type in BACKENDS and device_type not in self.backends:
            raise ValueError(
                f"{self.name} has no kernels for {device_type}, only for "
                f"{' and '.join(self.backends)}; keep the weight there, or quantize its values to "
                "another format"
            )


def _described(name: str) -> Format:
    module = importlib.import_module(f"{ggml.__name__}.{name}")
    return Format(name=name, **vars(module.DESCRIPTION))


_GGML = sorted(
    (_described(module.name) for module in pkgutil.iter_modules(ggml.__path__)),
    key=lambda format: (format.block, format.number),
)
_FPX = [
    Format(
        name=f"fp{bits}_e{e}m{bits - 1 - e}",
        block=1,
        block_bits=bits,
        has_row_scales=True,
        exponent_bits=e,
        mantissa_bits=bits - 1 - e,
        encoder=Encoder(LARGEST_FLOAT),
    )
    for bits in range(3, 8)
    for e in range(1, min(bits, 5))
]

FORMATS = {format.name: format for format in _GGML + _FPX}
GGML = tuple(format.name for format in _GGML)
FPX = tuple(format.name for format in _FPX)
ENCODED = tuple(name for name, format in FORMATS.items() if format.encoder)
KV_BLOCKS = (DEFAULT_KV, *(f.name for f in _GGML if f.kv and f.name != DEFAULT_KV))


def lookup(name: str) -> Format:
    """The format with this name or alias, in any case."""
    if not isinstance(name, str):
        raise TypeError(f"format must be a string such as 'q4_k', got {type(name).__name__}")
    lower = name.lower()
    format = FORMATS.get(ALIASES.get(lower, lower))
    if format is None:
        raise ValueError(
            f"format must be one of {', '.join([*GGML, *ALIASES])}, or fp{{1+e+m}}_e{{e}}m{{m}} "
            f"with 3 to 7 bits and e from 1 to 4; got {name!r}"
        )
    return format


def capabilities() -> dict[str, list[str]]:
    """The weight formats that have an encoder, and those that each back end has kernels for."""
    return {"with_encoder": list(ENCODED)} | {
        f"on_{backend}": [name for name, format in FORMATS.items() if backend in format.backends]
        for backend in BACKENDS
    }
