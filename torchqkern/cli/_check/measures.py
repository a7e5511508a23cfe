"""How far a result may lie from the reference, and what a device is asked to run."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchqkern._backends.layout import FLOAT_DTYPES
from torchqkern.cli._devices import has_bf16

# They reach the decode, small-batch and prefill kernels.
TOKENS = (1, 3, 9, 70)

# moe_ffn is three products, and the input of the last is far from Gaussian.
FFN_SLACK = 3
# A BF16 query lets attention round the operands of its two products to BF16. On a GPU, FP16 too.
BF16_ATTENTION_SLACK = 2.5
_ROUNDED_WEIGHTS = {torch.bfloat16: 6e-3, torch.float16: 1e-3}

# A case: what was run, its relative error, and the largest error allowed.
Cases = Iterator[tuple[str, float, float]]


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


def product_bound(dtype: torch.dtype, activations: str, device: torch.device) -> float:
    """The same where it runs: CUDA may round weights to a 16-bit type too."""
    rounded = _ROUNDED_WEIGHTS.get(dtype, 0) if device.type == "cuda" else 0
    return max(error_bound(dtype, activations), rounded)


def activation_modes(device: torch.device) -> tuple[str, ...]:
    return ("float", "int8") if device.type in ("cpu", "cuda") else ("float",)


def activation_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    return FLOAT_DTYPES if has_bf16(device) else (torch.float32, torch.float16)


def mismatch(actual: Tensor, expected: Tensor) -> float:
    """The share of the elements that differ."""
    if actual.shape != expected.shape:
        return math.inf
    return float((actual.cpu() != expected).double().mean())
