"""What goes with rounding an update into quantized weights: a report, and a way back.

peft merges with plain arithmetic on each weight, and has no hook before or after.
"""

import warnings
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from torch import Tensor, nn

from torchqkern._weights.adapters import merging_layer, peft_frames
from torchqkern._weights.rows import records
from torchqkern._weights.tensor import QuantTensor

_TALLY, _BEFORE = "_torchqkern_tally", "_weights_before_merging"


@dataclass
class Tally:
    """Sums over the change that was asked for, u, and the one that rounding made of it, v."""

    weights: int = 0
    uu: float = 0
    uv: float = 0
    vv: float = 0
    moves: Counter[tuple[str, str]] = field(default_factory=Counter)  # from a format to another

    def add(self, asked: Tensor, made: Tensor) -> None:
        pairs = (asked, asked), (asked, made), (made, made)
        uu, uv, vv = (float((a * b).sum()) for a, b in pairs)
        self.uu, self.uv, self.vv = self.uu + uu, self.uv + uv, self.vv + vv

    def report(self) -> None:
        sentences = []
        if self.weights and self.uu:
            kept = self.uv / self.uu
            noise = max(0.0, self.vv / self.uu - kept**2) ** 0.5
            sentences.append(
                f"{kept:.0%} of the update survived rounding into {self.weights} quantized "
                f"weight{'s' * (self.weights != 1)}, with noise of {noise:.0%} of its size; to "
                "keep it whole, call dequantize() on the model or the weight first"
            )
        for (old, new), count in self.moves.items():
            sentences.append(f"{old} has no encoder, so {count} of its weights became {new}")
        if sentences:
            warnings.warn(". ".join(sentences), stacklevel=1)


@contextmanager
def tally() -> Iterator[Tally]:
    """It is reported after the block or, inside a call of peft, once when that call ends."""
    frames = peft_frames()
    if not frames:
        yield (own := Tally())
        return own.report()
    variables = frames[-1].f_locals  # which are dropped as the outermost call returns
    if _TALLY not in variables:
        variables[_TALLY] = holder = _Holder(tally=Tally())
        weakref.finalize(holder, holder.tally.report)
    yield variables[_TALLY].tally


class _Holder(SimpleNamespace):
    """Unlike its base, it can be referred to weakly."""


def _fingerprint(weight: QuantTensor) -> int:
    return zlib.crc32(records(weight).cpu().contiguous().numpy().data)


def note_merge(weight: QuantTensor, merged: QuantTensor) -> None:
    """Subtracting the update would round again, so the adapter's layer keeps the old codes."""
    layer = merging_layer("merge")
    if layer is not None and isinstance(weight, nn.Parameter) and not weight.is_meta:
        before = weight.detach().to("cpu", copy=True)
        vars(layer).setdefault(_BEFORE, []).append((_fingerprint(merged), before))


def unmerged(weight: QuantTensor) -> QuantTensor | None:
    """While peft unmerges, the weight as it was before the merge, unless it has changed since."""
    layer = merging_layer("unmerge")
    if layer is None or not (kept := vars(layer).get(_BEFORE)):
        return None
    now = _fingerprint(weight)
    for place in reversed(range(len(kept))):
        if kept[place][0] == now:
            return kept.pop(place)[1].to(weight.device, weight.dtype)  # type: ignore[no-any-return]
    return None
