"""The checks of the ops on quantized weights."""

from itertools import cycle, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchqkern import reference
from torchqkern._backends.layout import FLOAT_DTYPES
from torchqkern._backends.samples import sample_canonical
from torchqkern._formats import FPX, GGML, lookup
from torchqkern._ops.library import ops
from torchqkern._weights.linear import linear
from torchqkern._weights.moe import moe_ffn, moe_matmul
from torchqkern._weights.tensor import QuantTensor, from_canonical
from torchqkern.cli._check.measures import (
    FFN_SLACK,
    TOKENS,
    Cases,
    activation_dtypes,
    activation_modes,
    error_bound,
    mismatch,
    product_bound,
    relative_error,
)
from torchqkern.cli._devices import CPU
from torchqkern.nn.experts import QuantExperts
from torchqkern.reference.moe import ACTIVATIONS, ALPHA, LIMIT

_OUT_FEATURES = 275  # ragged on purpose
_EXPERTS = 3


class _Sample:
    """A Gaussian weight in one format: canonical on the CPU, and packed on the device."""

    def __init__(self, format: str, device: torch.device, shape: tuple[int, ...]) -> None:
        self.format, self.device, self.in_features = format, device, shape[-1]
        self.generator = torch.Generator().manual_seed(0)
        self.weight = self.randn(*shape)
        self.data, self.scales = sample_canonical(self.weight, format)

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(dtype)

    def packed(self, dtype: torch.dtype = torch.float32) -> QuantTensor:
        spec = lookup(self.format)
        return from_canonical(self.data, self.scales, spec, self.in_features, dtype, self.device)

    def canonical(self) -> tuple[Tensor, Tensor, str]:
        return self.data, self.scales, self.format

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return reference.dequantize(self.data, self.scales, self.format, self.in_features, dtype)


def _matrix(format: str, device: torch.device) -> _Sample:
    return _Sample(format, device, (_OUT_FEATURES, 333 if format in FPX else 768))


def _quantize(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    spec = lookup(format)
    if spec.is_fpx:
        data, scales = reference.quantize(sample.weight, format)
        yield "codes", mismatch(sample.data, data), 0
        yield "scales", mismatch(sample.scales, scales), 0
    else:
        # A Gaussian cannot be coded in b bits with an error under 2^-b; GGML's come within 2.5x.
        bound = 2.5 * 2 ** -(spec.block_bits / spec.block)
        yield "round trip", relative_error(sample.values(), sample.weight), bound


def _pack(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    yield "round trip", mismatch(sample.packed()._canonical(), sample.data), 0


def _dequantize(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    for dtype in FLOAT_DTYPES:
        yield str(dtype), mismatch(sample.packed(dtype).dequantize(), sample.values(dtype)), 0


def _embedding(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    ids = torch.tensor([[0, _OUT_FEATURES - 1, 17], [17, 16, 15]])
    rows = F.embedding(ids.to(device), sample.packed())
    expected = reference.embedding(ids, sample.data, sample.scales, format, sample.in_features)
    yield "rows", mismatch(rows, expected), 0


def _linear(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    weight = sample.packed()
    for dtype in activation_dtypes(device):
        x = sample.randn(max(TOKENS), sample.in_features, dtype=dtype)
        bias = sample.randn(_OUT_FEATURES, dtype=dtype)
        expected = reference.linear(x.double(), sample.data, sample.scales, bias, format)
        for mode, tokens in product(activation_modes(device), TOKENS):
            y = linear(x[:tokens].to(device), weight, bias.to(device), activations=mode)
            error = relative_error(y, expected[:tokens])
            yield (
                f"{dtype}, {mode} activations, {tokens} tokens",
                error,
                product_bound(dtype, mode, device),
            )


def _routing(sample: _Sample, tokens: int) -> Tensor:
    """Two ids a token, some of them -1."""
    ids = torch.randint(-1, _EXPERTS, (tokens, 2), generator=sample.generator)
    ids[0, 0] = 0
    return ids


def _moe_matmul(format: str, device: torch.device) -> Cases:
    sample = _Sample(format, device, (_EXPERTS, _OUT_FEATURES, 77 if format in FPX else 256))
    weight = sample.packed()
    for tokens, dtype in zip(TOKENS[1:], cycle(activation_dtypes(device))):
        x, ids = sample.randn(tokens, sample.in_features, dtype=dtype), _routing(sample, tokens)
        expected = reference.moe_matmul(x.double(), ids, *sample.canonical())
        for mode in activation_modes(device):
            y = moe_matmul(x.to(device), weight, ids.to(device), activations=mode)
            error = relative_error(y, expected)
            yield (
                f"{dtype}, {mode} activations, {tokens} tokens",
                error,
                product_bound(dtype, mode, device),
            )


def _moe_ffn(format: str, device: torch.device) -> Cases:
    hidden, inner = (size + -size % lookup(format).block for size in (160, 96))
    gate_up = _Sample(format, device, (_EXPERTS, 2 * inner, hidden))
    down = _Sample(format, device, (_EXPERTS, hidden, inner))
    weights = gate_up.packed(), down.packed()
    # Each format takes one activation, and the formats take turns.
    activation = ACTIVATIONS[(GGML + FPX).index(format) % len(ACTIVATIONS)]
    x, ids = gate_up.randn(max(TOKENS), hidden) / 16, _routing(gate_up, max(TOKENS))
    router = gate_up.randn(*ids.shape).softmax(-1)
    canonical = gate_up.canonical(), None, down.canonical()
    expected = reference.moe_ffn(x.double(), ids, router, *canonical, activation=activation)
    x, ids, router = x.to(device), ids.to(device), router.to(device)
    for mode, n in product(activation_modes(device), TOKENS):
        y = moe_ffn(x[:n], *weights, ids[:n], router[:n], activation=activation, activations=mode)
        error, bound = relative_error(y, expected[:n]), FFN_SLACK * error_bound(x.dtype, mode)
        yield f"{activation}, {mode} activations, {n} tokens", error, bound
    # With a shared expert and a residual, where the 16-bit types take turns too.
    dtype = activation_dtypes(device)[1:][(GGML + FPX).index(format) % 2 - 1]
    x = x.to(dtype)
    gate, last = ((w._packed, w._scales, format) for w in weights)
    stacks = *gate, None, None, None, *last, None, None, inner, "silu", ALPHA, LIMIT, "float"
    for n in (TOKENS[0], TOKENS[-1]):
        y = ops.fused_moe_ffn(x[:n], ids[:n], router[:n], *stacks, x[:n], 0.5, x[:n], None)
        rows, routing = x[:n].cpu().double(), (ids[:n].cpu(), router[:n].cpu())
        more: dict[str, Any] = {"residual": rows, "residual_scale": 0.5, "shared": rows}
        expected = reference.fused_moe_ffn(rows, *routing, *canonical, **more)
        bound = FFN_SLACK * error_bound(dtype, "float")
        yield f"fused, {dtype}, {n} tokens", relative_error(y, expected), bound


def _backward(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    weight, values = sample.packed(), sample.values(torch.float64)
    for dtype in activation_dtypes(device):
        grad = sample.randn(TOKENS[2], _OUT_FEATURES, dtype=dtype)
        x = grad.new_zeros((len(grad), sample.in_features), device=device, requires_grad=True)
        (found,) = torch.autograd.grad(linear(x, weight), x, grad.to(device))
        error = relative_error(found, grad.double() @ values)
        yield str(dtype), error, product_bound(dtype, "float", device)


def fused(format: str, device: torch.device) -> Cases:
    """Every prologue and epilogue, beside a second weight in its own format and in another."""
    first = _Sample(format, device, (_OUT_FEATURES, 768))
    for (dtype, other), tokens in product(
        zip(activation_dtypes(device), (format, "q8_0", format), strict=False), TOKENS
    ):
        samples = first, _Sample(other, device, first.weight.shape)
        weights = [sample.packed() for sample in samples]
        x, norm = first.randn(tokens, 768, dtype=dtype), first.randn(768, dtype=dtype) / 16
        biases = [first.randn(_OUT_FEATURES, dtype=dtype), None]
        residual = first.randn(tokens, _OUT_FEATURES, dtype=dtype)
        rest = norm, 0.1, 0.0, "silu", residual, 0.5
        expected = reference.fused_linear(
            x.double(), [s.canonical() for s in samples], biases, *rest
        )
        x, biases, rest = tree_map_only(Tensor, lambda t: t.to(device), (x, biases, rest))
        packed = [w._packed for w in weights], [w._scales for w in weights], biases
        sizes = f"{format} {other}", [_OUT_FEATURES] * 2, 768
        error = relative_error(ops.fused_linear(x, *packed, *sizes, *rest, "float"), expected)
        yield f"{dtype}, {tokens} tokens", error, FFN_SLACK * error_bound(dtype, "float")


@torch.no_grad()
def experts_on_cpu(format: str, device: torch.device) -> Cases:
    """A call from the GPU's stream, and the replays of a graph, give the CPU's own bits."""
    gate_up, down = (_Sample(format, CPU, (_EXPERTS, rows, 256)) for rows in (512, 256))
    experts = QuantExperts(gate_up.packed(), down.packed())
    experts.keep_on_cpu = True

    def tokens() -> list[Tensor]:
        return [down.randn(3, 256) / 16, _routing(down, 3), down.randn(3, 2).softmax(-1)]

    given = tokens()
    moved = [tensor.to(device) for tensor in given]
    yield "on a stream", mismatch(experts(*moved), experts(*given)), 0
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        y = experts(*moved)
    for replay in range(2):
        given = tokens()
        for old, new in zip(moved, given, strict=True):
            old.copy_(new)
        graph.replay()
        yield f"replay {replay + 1} of a graph", mismatch(y, experts(*given)), 0


CHECKS = {
    "pack, unpack": _pack,
    "dequantize": _dequantize,
    "embedding": _embedding,
    "linear": _linear,
    "linear's gradient": _backward,
    "quantize": _quantize,
    "moe_matmul": _moe_matmul,
    "moe_ffn": _moe_ffn,
}
