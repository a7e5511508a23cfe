"""What quantize_ tells of its work."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerReport:
    """What became of one weight. `format` is None if it stays in floating point."""

    name: str
    shape: tuple[int, ...]
    format: str | None
    note: str = ""


@dataclass(frozen=True)
class QuantizeReport:
    """What `quantize_` did. The byte counts are those of all the model's parameters."""

    layers: tuple[LayerReport, ...]
    bytes_before: int
    bytes_after: int

    def __str__(self) -> str:
        groups = defaultdict(list)
        for layer in self.layers:
            groups[layer.format or "float", layer.note].append(layer.name or "(the model)")
        lines = [f"parameters: {_size(self.bytes_before)} -> {_size(self.bytes_after)}"]
        for (format, note), names in groups.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"  {format}: {names[0]}{more}" + (f" ({note})" if note else ""))
        return "\n".join(lines if groups else [*lines, "  no layer to quantize was found"])


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:,.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"
