"""Runs every op that a device has against the reference, for `python -m torchqkern check`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchqkern import _cuda, _native, reference
from torchqkern._formats import FPX, GGML, KV, KV_DTYPES, lookup
from torchqkern._functional import linear
from torchqkern._moe import moe_ffn, moe_matmul
from torchqkern._ops.layout import FLOAT_DTYPES
from torchqkern._ops.library import ops
from torchqkern._tensor import QuantTensor, from_canonical
from torchqkern.reference.moe import ACTIVATIONS

# Ragged on purpose. The token counts reach the decode, small-batch and prefill kernels.
_OUT_FEATURES = 275
_TOKENS = (1, 3, 9, 70)
_EXPERTS = 3
_KEYS = 601

# moe_ffn is three products, and the input of the last is far from Gaussian.
FFN_SLACK = 3
# A BF16 query lets attention round the operands of its two products to BF16.
BF16_ATTENTION_SLACK = 2.5

# A case: what was run, its relative error, and the largest error allowed.
Cases = Iterator[tuple[str, float, float]]


@dataclass
class Result:
    """All the cases of one op on one back end."""

    backend: str
    name: str
    cases: int = 0
    worst: float = 0.0
    failures: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        error = f", largest relative error {self.worst:.1e}" if self.worst else ""
        return f"{self.cases} {'case' if self.cases == 1 else 'cases'}{error}"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The L2 norm of the difference over that of `expected`; infinite for a NaN or wrong shape."""
    if actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = float((actual - expected).norm() / expected.norm().clamp_min(1e-300))
    return math.inf if math.isnan(error) else error


def error_bound(dtype: torch.dtype, activations: str) -> float:
    """The relative error that one product may have on Gaussian input."""
    return 1e-2 if activations == "int8" else max(1e-5, torch.finfo(dtype).eps / 2)


def activation_modes(device: torch.device) -> tuple[str, ...]:
    return ("float", "int8") if device.type == "cpu" else ("float",)


def _activation_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    lacks_bf16 = device.type == "cuda" and _cuda.hooks().level(device.index) == "sm75"
    return (torch.float32, torch.float16) if lacks_bf16 else FLOAT_DTYPES


def _mismatch(actual: Tensor, expected: Tensor) -> float:
    """The share of the elements that differ."""
    if actual.shape != expected.shape:
        return math.inf
    return float((actual.cpu() != expected).double().mean())


def _randn(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class _Sample:
    """A Gaussian weight in one format: canonical on the CPU, and packed on the device."""

    def __init__(self, format: str, device: torch.device, shape: tuple[int, ...]) -> None:
        self.format, self.device, self.in_features = format, device, shape[-1]
        self.generator = torch.Generator().manual_seed(0)
        self.weight = self.randn(*shape)
        self.data, self.scales = ops.quantize(self.weight, format)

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
        yield "codes", _mismatch(sample.data, data), 0
        yield "scales", _mismatch(sample.scales, scales), 0
    else:
        # A Gaussian cannot be coded in b bits with an error under 2^-b; GGML's come within 2.5x.
        bound = 2.5 * 2 ** -(spec.block_bits / spec.block)
        yield "round trip", relative_error(sample.values(), sample.weight), bound


def _pack(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    yield "round trip", _mismatch(sample.packed()._canonical(), sample.data), 0


def _dequantize(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    for dtype in FLOAT_DTYPES:
        yield str(dtype), _mismatch(sample.packed(dtype).dequantize(), sample.values(dtype)), 0


def _embedding(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    ids = torch.tensor([[0, _OUT_FEATURES - 1, 17], [17, 16, 15]])
    rows = F.embedding(ids.to(device), sample.packed())
    expected = reference.embedding(ids, sample.data, sample.scales, format, sample.in_features)
    yield "rows", _mismatch(rows, expected), 0


def _linear(format: str, device: torch.device) -> Cases:
    sample = _matrix(format, device)
    weight = sample.packed()
    for dtype in _activation_dtypes(device):
        x = sample.randn(max(_TOKENS), sample.in_features, dtype=dtype)
        bias = sample.randn(_OUT_FEATURES, dtype=dtype)
        expected = reference.linear(x.double(), sample.data, sample.scales, bias, format)
        for mode, tokens in product(activation_modes(device), _TOKENS):
            y = linear(x[:tokens].to(device), weight, bias.to(device), activations=mode)
            error = relative_error(y, expected[:tokens])
            yield f"{dtype}, {mode} activations, {tokens} tokens", error, error_bound(dtype, mode)


def _routing(sample: _Sample, tokens: int) -> Tensor:
    """Two ids a token, some of them -1."""
    ids = torch.randint(-1, _EXPERTS, (tokens, 2), generator=sample.generator)
    ids[0, 0] = 0
    return ids


def _moe_matmul(format: str, device: torch.device) -> Cases:
    sample = _Sample(format, device, (_EXPERTS, _OUT_FEATURES, 77 if format in FPX else 256))
    weight = sample.packed()
    for tokens, dtype in zip(_TOKENS[1:], FLOAT_DTYPES, strict=True):
        x, ids = sample.randn(tokens, sample.in_features, dtype=dtype), _routing(sample, tokens)
        expected = reference.moe_matmul(x.double(), ids, *sample.canonical())
        for mode in activation_modes(device):
            error = relative_error(moe_matmul(x, weight, ids, activations=mode), expected)
            yield f"{dtype}, {mode} activations, {tokens} tokens", error, error_bound(dtype, mode)


def _moe_ffn(format: str, device: torch.device) -> Cases:
    hidden, inner = (256, 256) if lookup(format).block == 256 else (160, 96)
    gate_up = _Sample(format, device, (_EXPERTS, 2 * inner, hidden))
    down = _Sample(format, device, (_EXPERTS, hidden, inner))
    weights = gate_up.packed(), down.packed()
    # Each format takes one activation, and the formats take turns.
    activation = ACTIVATIONS[(GGML + FPX).index(format) % len(ACTIVATIONS)]
    x, ids = gate_up.randn(max(_TOKENS), hidden) / 16, _routing(gate_up, max(_TOKENS))
    router = gate_up.randn(*ids.shape).softmax(-1)
    canonical = gate_up.canonical(), None, down.canonical()
    expected = reference.moe_ffn(x.double(), ids, router, *canonical, activation=activation)
    for mode, n in product(activation_modes(device), _TOKENS):
        y = moe_ffn(x[:n], *weights, ids[:n], router[:n], activation=activation, activations=mode)
        bound = FFN_SLACK * error_bound(x.dtype, mode)
        yield (
            f"{activation}, {mode} activations, {n} tokens",
            relative_error(y, expected[:n]),
            bound,
        )


def _write(rows: Tensor, format: str) -> Tensor:
    """Rows as a cache stores them, without the ops that write one."""
    return rows.to(KV_DTYPES[format]) if format in KV_DTYPES else ops.quantize(rows, format)[0]


def _kv_rows(format: str, device: torch.device) -> Cases:
    rows = _randn(2, 3, 5, 96)
    expected = _write(rows, format)
    cache = torch.zeros_like(expected)
    ops.kv_write(cache, rows, format)
    yield "kv_write", _mismatch(cache, expected), 0
    pool, slots = torch.zeros_like(expected), torch.arange(10).flip(0)
    ops.kv_write_slots(pool, rows.transpose(1, 2).flatten(0, 1)[slots], slots, format)
    yield "kv_write_slots", _mismatch(pool, expected), 0
    read = ops.kv_read(expected, format, torch.float32)
    yield "kv_read", _mismatch(read, reference.kv_read(expected, format)), 0


def _hadamard(format: str, device: torch.device) -> Cases:
    x = _randn(7, 256).to(KV_DTYPES[format])
    for block in (2, 32, 256):
        error = relative_error(ops.hadamard(x, block), reference.hadamard(x.double(), block))
        yield f"blocks of {block}", error, error_bound(x.dtype, "float")


def _kv(format: str, *shape: int) -> tuple[Tensor, Tensor, str, str]:
    """Keys in `format`, and values in the next one."""
    other = KV[(KV.index(format) + 1) % len(KV)]
    key, value = _randn(*shape, 96 + 64).split([96, 64], -1)
    return _write(key, format), _write(value, other), format, other


def _attends(name: str, case: str, query: Tensor, *rest: Any) -> Cases:
    expected, _ = getattr(reference, name)(query.double(), *rest)
    error = relative_error(getattr(ops, name)(query, *rest)[0], expected)
    slack = BF16_ATTENTION_SLACK if query.dtype == torch.bfloat16 else 1
    yield f"{query.dtype}, {case}", error, slack * error_bound(query.dtype, "float")


def _attention(format: str, device: torch.device) -> Cases:
    cache = _kv(format, 1, 2, _KEYS)
    for dtype, queries in product(FLOAT_DTYPES, (1, max(_TOKENS))):
        query = _randn(1, 4, queries, 96, seed=1).to(dtype)
        mask = _randn(queries, _KEYS) > -1
        plain, capped = (
            (None, None, 0.1, 0, "none", 0),
            (mask, _randn(4), 0.1, 2, "lower_right", 500),
        )
        yield from _attends("attention", f"{queries} queries", query, *cache, *plain)
        yield from _attends("attention", f"{queries} queries, every option", query, *cache, *capped)


def _paged_attention(format: str, device: torch.device) -> Cases:
    pools, table = _kv(format, 12, 2, 16), torch.arange(12).view(4, 3).T
    sequences = table, torch.tensor([0, 1, 41, 44]), torch.tensor([64, 47, 3])
    for dtype in FLOAT_DTYPES:
        query, options = _randn(44, 4, 96, seed=1).to(dtype), (_randn(4), 0.1, 2, 50)
        yield from _attends("paged_attention", "3 sequences", query, *pools, *sequences, *options)


Check = Callable[[str, torch.device], Cases]
_EVERY_DEVICE: dict[str, Check] = {
    "pack, unpack": _pack,
    "dequantize": _dequantize,
    "embedding": _embedding,
    "linear": _linear,
}
_CPU_ONLY: dict[str, Check] = {
    "quantize": _quantize,
    "moe_matmul": _moe_matmul,
    "moe_ffn": _moe_ffn,
}


def _checks(device: torch.device) -> list[tuple[str, Check, tuple[str, ...]]]:
    """Each check of the device, with its name and its formats."""
    if device.type != "cpu":
        return [(name, check, FPX) for name, check in _EVERY_DEVICE.items()]
    return [
        *((name, check, GGML + FPX) for name, check in (_EVERY_DEVICE | _CPU_ONLY).items()),
        ("kv rows", _kv_rows, KV),
        ("hadamard", _hadamard, tuple(KV_DTYPES)),
        ("attention", _attention, KV),
        ("paged_attention", _paged_attention, KV),
    ]


def _run_checks(backend: str, device: torch.device) -> Iterator[Result]:
    for name, check, formats in _checks(device):
        result = Result(backend, name)
        for format in formats:
            try:
                for case, error, bound in check(format, device):
                    result.cases += 1
                    result.worst = max(result.worst, error)
                    if error > bound:
                        result.failures.append(f"{format}, {case}: {error:.2e} > {bound:.2e}")
            except Exception as fault:  # one broken kernel must not hide the state of the rest
                result.cases += 1
                result.failures.append(f"{format}: {type(fault).__name__}: {fault}")
        yield result


def run(device: torch.device) -> Iterator[Result]:
    """On a CPU, checks every instruction set that it has; on a GPU, its primitives come first."""
    if device.type == "cuda":
        for name, passed in _cuda.check_primitives(device):
            yield Result("cuda", name, 1, failures=[] if passed else ["differs from its model"])
        yield from _run_checks("cuda", device)
    else:
        for isa in _native.cpu_isas():
            with _native.using_cpu_isa(isa):
                yield from _run_checks(isa, device)
