"""The kernels that decode, store and rotate whole rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchqkern import reference
from torchqkern._backends.layout import FLOAT_DTYPES, TILE_WEIGHTS
from torchqkern._backends.mps.layout import pack, padded_rows
from torchqkern._backends.mps.shader import (
    LANES,
    byte_strides,
    ceil_div,
    format_type,
    shader,
    type_code,
)
from torchqkern._backends.mps.trust import Kernel, Samples
from torchqkern._backends.samples import sample_canonical
from torchqkern._backends.schemas import ops
from torchqkern._formats import KV_BLOCK, KV_BLOCK_BYTES, KV_DTYPES, lookup

MAX_RANK = 4  # of a tensor of rows that a shader addresses
_SIMDGROUPS = 4
_SEARCH_LANES = 16  # for each block; see csrc/mps/attention/fit.h


def _layout(rows: Tensor) -> list[int]:
    """The RowLayout of csrc/mps/elements.h."""
    missing = MAX_RANK - rows.dim()
    return [*(1, 1, *rows.shape[:-1])[-2:], *[0] * missing, *byte_strides(rows)]


@dataclass(frozen=True)
class Decode(Kernel):
    """The rows of `data` that `ids` name, or else all, into a contiguous out: (..., K).

    `scales` has one for each row, or none. A row of `data` is padded to 32 weights.
    """

    format: str

    def launch(self, data: Tensor, scales: Tensor | None, ids: Tensor | None, out: Tensor) -> None:
        rows, has_scales = out.shape[:-1].numel(), lookup(self.format).has_row_scales
        job = [*_layout(data), data.shape[:-1].numel(), rows, out.shape[-1]]
        job += [int(has_scales), type_code(ids), type_code(out)]
        decode = shader("linear/dequantize.metal", _SIMDGROUPS, format=format_type(self.format))
        decode.launch((1, ceil_div(rows, _SIMDGROUPS), 1), data, scales, ids, out, job)

    def plain(self, data: Tensor, scales: Tensor | None, ids: Tensor | None, out: Tensor) -> None:
        spec, columns, count = lookup(self.format), out.shape[-1], data.shape[:-1].numel()
        if count == 0:
            out.fill_(torch.nan)
            return
        data = data.reshape(count, -1)[:, : spec.row_bytes(columns)]
        ids = torch.arange(count, device=out.device) if ids is None else ids.view(-1)
        step = max(1, TILE_WEIGHTS // columns)
        for some, rows in zip(ids.split(step), out.view(-1, columns).split(step), strict=True):
            held = some.clamp(0, count - 1)
            own = scales.view(-1)[held] if scales is not None and scales.numel() else rows[:0, 0]
            values = reference.dequantize(data[held], own, self.format, columns)
            rows.copy_(values.masked_fill((held != some)[:, None], torch.nan))

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        block = lookup(self.format).block
        columns = ceil_div(301, block) * block
        data, scales = sample_canonical(randn(16, columns), self.format)
        data = padded_rows(pack(data, self.format, columns))
        yield data.view(2, 2, 4, -1), scales, None, randn(16, columns)
        for dtype in FLOAT_DTYPES[1:]:
            yield data, scales, torch.tensor([15, 16, 3]), randn(3, columns, dtype=dtype)


@dataclass(frozen=True)
class Write(Kernel):
    """Encodes float `rows` into `cache`, or with `slots`, (tokens, heads, row) into a pool."""

    format: str

    def launch(self, rows: Tensor, slots: Tensor | None, cache: Tensor) -> None:
        columns, capacity = rows.shape[-1], 0
        if slots is not None:
            rows, capacity = rows.unsqueeze(2), cache.shape[0] * cache.shape[2]
        if self.format in KV_DTYPES:
            write, threads, stored = shader("attention/write_floats.metal", 2), columns, cache
        else:
            write = shader("attention/write_blocks.metal", 1, format=format_type(self.format))
            threads, stored = columns // KV_BLOCK * _SEARCH_LANES, None
        job = [*_layout(rows), *_layout(cache), columns, type_code(rows), type_code(stored)]
        job += [type_code(slots), capacity]
        groups = ceil_div(threads, write.threads), rows.shape[:-1].numel(), 1
        write.launch(groups, rows, slots, cache, job)

    def plain(self, rows: Tensor, slots: Tensor | None, cache: Tensor) -> None:
        """The reference has no GGML quantizer, so the CPU encodes the new rows."""
        encoded = torch.empty((*rows.shape[:-1], cache.shape[-1]), dtype=cache.dtype, device="cpu")
        ops.kv_write(encoded, rows.cpu(), self.format)
        if slots is None:
            cache.copy_(encoded)
            return
        size, slots = cache.shape[2], slots.cpu()
        kept = (slots >= 0) & (slots < len(cache) * size)
        if kept.any():
            slots = slots[kept].to(cache.device)
            cache[slots // size, :, slots % size] = encoded[kept].to(cache.device)

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        width = 96 if self.format in KV_DTYPES else 3 * KV_BLOCK_BYTES[self.format]
        cache = torch.zeros(2, 2, 2, width, dtype=KV_DTYPES.get(self.format, torch.uint8))
        rows = randn(2, 2, 2, 96)
        rows[1, 0, 1, 40] = torch.nan
        yield rows, None, cache
        yield randn(3, 2, 96, dtype=torch.bfloat16), torch.tensor([3, -1, 0]), cache

    def compare(self, actual: list[Any], expected: list[Any]) -> None:
        """A GPU that rounds otherwise may choose other scales, which must be about as good."""
        rows, slots, _ = expected
        ours, theirs = (reference.kv_read(args[2], self.format) for args in (actual, expected))
        target = torch.zeros_like(theirs)
        Write("f32").plain(rows, slots, target)
        errors = [(values - target).square().sum(-1) for values in (ours, theirs)]
        torch.testing.assert_close(*errors, rtol=0.05, atol=0, equal_nan=True)


@dataclass(frozen=True)
class Hadamard(Kernel):
    """From x to y, both contiguous."""

    block: int

    def launch(self, x: Tensor, y: Tensor) -> None:
        groups = 1, ceil_div(x.numel(), _SIMDGROUPS * max(self.block, LANES)), 1
        rotate = shader("attention/hadamard.metal", _SIMDGROUPS, block=self.block)
        rotate.launch(groups, x, y, [x.numel(), type_code(x)])

    def plain(self, x: Tensor, y: Tensor) -> None:
        runs = x.float().view(-1, self.block) * self.block**-0.5
        for _ in range(self.block.bit_length() - 1):  # each turn takes the lowest bit to the top
            even, odd = runs[:, ::2], runs[:, 1::2]
            runs = torch.cat([even + odd, even - odd], 1)
        y.copy_(runs.view(x.shape))

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        for dtype in FLOAT_DTYPES:
            yield randn(5, self.block, dtype=dtype), randn(5, self.block, dtype=dtype)
