"""The kernels of linear and of the experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern import reference
from torchqkern._backends.layout import FLOAT_DTYPES, PANEL_ROWS, TILE_WEIGHTS
from torchqkern._backends.mps.layout import UNIT, pack, padded_rows
from torchqkern._backends.mps.shader import (
    ELEMENTS,
    Shader,
    ceil_div,
    check_count,
    format_type,
    shader,
    type_code,
)
from torchqkern._backends.mps.trust import Kernel, Samples
from torchqkern._backends.samples import sample_canonical
from torchqkern._formats import lookup
from torchqkern.reference.moe import ACTIVATIONS, ALPHA, activate

# For each count of tokens that matvec.metal takes at once, the rows that still fit the registers.
_MATVEC_ROWS = {1: 4, 4: 2}
_MATVEC_SIMDGROUPS = 2
_MATMUL_SIMDGROUPS = 4


@cache
def _product_shader(format: str, dtype: torch.dtype, tokens: int) -> Shader:
    macros = {"format": format_type(format), "input": ELEMENTS[dtype], "tokens": tokens}
    if tokens in _MATVEC_ROWS:
        return shader(
            "linear/matvec.metal", _MATVEC_SIMDGROUPS, rows=_MATVEC_ROWS[tokens], **macros
        )
    return shader("linear/matmul.metal", _MATMUL_SIMDGROUPS, **macros)


def _route(ids: Tensor, experts: int, tile_size: int) -> tuple[Tensor, Tensor]:
    """The choices in order of expert, and their tiles."""
    choices, buckets = ids.numel(), experts + 2
    order = ids.new_empty(choices, dtype=torch.int32)
    tiles = ids.new_empty((choices // tile_size + buckets, 3), dtype=torch.int32)
    job = [choices, experts, type_code(ids), tile_size]
    shader("moe/route.metal", 1).launch((1, buckets, 1), ids, order, tiles, job)
    return order, tiles


@dataclass(frozen=True)
class Product(Kernel):
    """y[choice] = x[its input] @ weight[its expert].T + bias[its expert].

    y: (..., N) has a row for each choice, and `ids` its expert, unless there is one matrix.
    x: (..., K), where each row serves equally many choices in turn. bias: (experts, N) or (N,).
    All are contiguous, but that the rows of a 2-D bias or y may lie apart.
    """

    format: str
    dtype: torch.dtype
    tokens: int
    routed: bool

    def launch(
        self,
        x: Tensor,
        packed: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        ids: Tensor | None,
        y: Tensor,
    ) -> None:
        columns, rows = x.shape[-1], y.shape[-1]
        choices, y_stride = y.numel() // rows, y.stride(0) if y.dim() == 2 else rows
        inputs = x.numel() // columns if columns else 1
        if columns % UNIT:
            x = F.pad(x, (0, -columns % UNIT))
        panels, panel_bytes = packed.shape[-2:]
        units, experts = ceil_div(columns, UNIT), packed.shape[0] if self.routed else 1
        job = [
            *(rows, units, panel_bytes // PANEL_ROWS, panels * panel_bytes, scales.shape[-1]),
            *(choices, choices // inputs, units * UNIT * x.element_size()),
            *(experts, type_code(ids)),
            *(type_code(bias), 0 if bias is None else bias.stride(0), type_code(y), y_stride),
        ]
        product = _product_shader(self.format, self.dtype, self.tokens)
        tiles = ceil_div(choices, self.tokens)
        if self.tokens in _MATVEC_ROWS:
            bands = ceil_div(rows, _MATVEC_SIMDGROUPS * _MATVEC_ROWS[self.tokens])
            product.launch((tiles, bands, 1), x, packed, scales, bias, ids, y, job)
            return
        order, table = (None, None) if ids is None else _route(ids, experts, self.tokens)
        groups = tiles if table is None else len(table), ceil_div(panels, _MATMUL_SIMDGROUPS), 1
        product.launch(groups, x, packed, scales, bias, order, table, y, job)

    def _multiply(self, x: Tensor, packed: Tensor, scales: Tensor, rows: int) -> Tensor:
        columns = x.shape[1]
        data = padded_rows(packed)[:rows, : lookup(self.format).row_bytes(columns)]
        step = max(1, TILE_WEIGHTS // max(1, columns))
        tiles = (
            reference.dequantize(data[i : i + step], scales[i : i + step], self.format, columns)
            for i in range(0, rows, step)
        )
        return torch.cat([x @ tile.T for tile in tiles], 1)

    def plain(
        self,
        x: Tensor,
        packed: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        ids: Tensor | None,
        y: Tensor,
    ) -> None:
        x, y = x.float().view(x.shape[:-1].numel(), x.shape[-1]), y.view(-1, y.shape[-1])
        choices, rows = y.shape
        if ids is None:
            y.copy_(self._multiply(x, packed, scales, rows) + (0 if bias is None else bias))
            return
        ids = ids.view(-1)
        on_host = ids.cpu()
        total = x.new_zeros(y.shape).masked_fill_((ids != -1)[:, None], torch.nan)
        for expert in on_host[(on_host >= 0) & (on_host < len(packed))].unique().tolist():
            chosen = (on_host == expert).nonzero()[:, 0].to(x.device)
            inputs = x[chosen // (choices // len(x))]
            product = self._multiply(inputs, packed[expert], scales[expert], rows)
            total[chosen] = product if bias is None else product + bias[expert]
        y.copy_(total)

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        """Ragged in every size, with more than one turn of the loop over a row."""
        is_long, block = self.tokens in _MATVEC_ROWS, lookup(self.format).block
        columns = ceil_div(1061 if is_long else 157, block) * block
        stack, rows = (2,) if self.routed else (), 9 if is_long else 21
        data, scales = sample_canonical(randn(*stack, rows, columns), self.format)
        ids = torch.tensor([1, -1, 0, 2] + [1] * self.tokens + [0, 1] * 2) if stack else None
        inputs = self.tokens + 3 if ids is None else len(ids) // (1 if is_long else 2)
        x, bias = randn(inputs, columns, dtype=self.dtype), randn(*stack, rows, dtype=self.dtype)
        y = randn(inputs if ids is None else len(ids), rows, dtype=self.dtype)
        yield x, pack(data, self.format, columns), scales, bias, ids, y


@lru_cache(maxsize=256)
def product_for(format: str, dtype: torch.dtype, choices: int, experts: int | None) -> Product:
    """`experts` is None for linear. The limits come from counting instructions, not timings."""
    check_count(choices, "the result")
    if experts is None and choices <= 8:
        tokens = 1 if choices == 1 else 4
    elif experts is not None and choices <= 3 * experts:
        tokens = 1
    else:
        tokens = 32 if choices <= 32 * (experts or 1) else 64
    return Product(format, dtype, tokens, experts is not None)


@dataclass(frozen=True)
class Gate(Kernel):
    """gate_up: (choices, 2I) to out: (choices, I); both FP32 and contiguous."""

    def launch(
        self, gate_up: Tensor, activation: str, alpha: float, limit: float, out: Tensor
    ) -> None:
        gate, (choices, columns) = shader("moe/gate.metal", 2), out.shape
        job, clamping = [columns, ACTIVATIONS.index(activation)], [float(alpha), float(limit)]
        gate.launch((ceil_div(columns, gate.threads), choices, 1), gate_up, out, job, clamping)

    def plain(
        self, gate_up: Tensor, activation: str, alpha: float, limit: float, out: Tensor
    ) -> None:
        if out.numel():
            out.copy_(activate(gate_up, activation, alpha, limit))

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        for activation in ACTIVATIONS:
            yield 3 * randn(2, 140), activation, ALPHA, 2.0, randn(2, 70)


@dataclass(frozen=True)
class Combine(Kernel):
    """outputs: FP32 (choices, H); ids, weights: (tokens, top_k); y: (tokens, H). All contiguous."""

    def launch(self, outputs: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> None:
        combine, (tokens, columns) = shader("moe/combine.metal", 2), y.shape
        job = [columns, ids.shape[1], type_code(ids), type_code(weights), type_code(y)]
        groups = ceil_div(columns, combine.threads), tokens, 1
        combine.launch(groups, outputs, ids, weights, y, job)

    def plain(self, outputs: Tensor, ids: Tensor, weights: Tensor, y: Tensor) -> None:
        weights = weights.float().masked_fill(ids == -1, 0)
        y.copy_((weights[..., None] * outputs.view(*ids.shape, y.shape[1])).sum(1))

    def samples(self, randn: Callable[..., Tensor]) -> Samples:
        ids = torch.tensor([[0, 1], [2, -1]])
        outputs = randn(4, 70) * (ids != -1).view(4, 1)
        for dtype in FLOAT_DTYPES:
            yield outputs, ids, randn(2, 2, dtype=dtype), randn(2, 70, dtype=dtype)
