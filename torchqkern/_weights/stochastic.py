"""Stochastic rounding of an update that is small beside a quantized weight's steps.

The old values lie on the format's grid, so rounding to the nearest would give them back, and lose
the update. Here each moves a whole step, with the chance that makes its mean right. The encoder
then finds the same grid again.
"""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern._formats import Format

_SMALL = 0.4  # of a step. Rounding to the nearest keeps over 90% of a normal update of this RMS.
_CHUNK = 1 << 22  # weights at a time


def _run_length(format: Format, columns: int) -> int:
    """So many neighbours are sure to share their scales. Some K-quants have a scale for each 16."""
    if format.is_fpx:
        return columns
    return 32 if format.block == 32 or format.tables else 16


def _steps(runs: Tensor, upward: Tensor, is_even: bool) -> Tensor:
    """How far each value is from another level, as its run shows. Infinite if it shows none."""
    levels = runs.sort().values
    if is_even:
        gaps = levels.diff()
        return gaps.masked_fill(gaps == 0, torch.inf).amin(-1, keepdim=True).expand_as(runs)
    above = torch.searchsorted(levels, runs, right=True) + 1
    places = torch.where(upward, above, torch.searchsorted(levels, runs))
    return (F.pad(levels, (1, 1), value=torch.inf).gather(-1, places) - runs).abs()


def _rows_on_the_grid(old: Tensor, new: Tensor, format: Format, draws: torch.Generator) -> Tensor:
    # What only scales a row, as DoRA and IA3 do, goes into its scales and needs no step.
    factor = (new * old).sum(-1, keepdim=True) / old.square().sum(-1, keepdim=True)
    is_even, width = not (format.is_fpx or format.tables), _run_length(format, old.shape[-1])
    runs, wanted = (old * factor.nan_to_num(1, 1, 1)).reshape(-1, width), new.reshape(-1, width)
    update = wanted - runs
    steps = _steps(runs, update > 0, is_even)
    moved = (
        runs + (update / steps + torch.empty_like(runs).uniform_(generator=draws)).floor() * steps
    )
    is_small = update.norm(2, -1, True) < _SMALL * steps.nan_to_num(posinf=0).norm(2, -1, True)
    # A step out of the run's range could change its scale, and so round all its values anew.
    is_inside = (wanted >= runs.amin(-1, keepdim=True)) & (wanted <= runs.amax(-1, keepdim=True))
    return torch.where(is_small & is_inside & moved.isfinite(), moved, wanted).view(old.shape)


def on_the_grid(old: Tensor, new: Tensor, format: Format) -> Tensor:
    """What to encode in place of `new`. Both are FP32 (rows, columns), and `old` is in `format`.

    The draws depend on the update alone, so that every process gets the same weight.
    """
    device, old, new = old.device, old.cpu(), new.cpu()
    draws = torch.Generator().manual_seed(zlib.crc32((new - old).sum(-1).numpy().data))
    rows = max(1, _CHUNK // old.shape[-1])
    chunks = zip(old.split(rows), new.split(rows), strict=True)
    return torch.cat([_rows_on_the_grid(*chunk, format, draws) for chunk in chunks]).to(device)
