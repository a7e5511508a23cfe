"""A random matmul with its float64 result, for the emulator or a real GPU."""

from contextlib import nullcontext

import pytest
import torch
from support import formats_on

from torchqkern import reference
from torchqkern._formats import GGML, random_canonical

# One format of each width; the others differ from these in constants alone.
WIDTHS = ["fp3_e1m1", "fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp7_e4m2"]
CUDA_GGML = formats_on("cuda", GGML)
both_halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
# Of the L2 norm, where weights are rounded to this type.
ROUNDED_WEIGHTS = {torch.float16: 1e-3, torch.bfloat16: 6e-3}


def use_for(dtype):
    return "exact" if dtype == torch.float32 else "forward"


def possible_plans(gpu, format, splits, use="forward"):
    """One plan for each tiling that the GPU can run."""
    return [plan for plan in gpu.plans(0, format, 4096, 4096, 1, use)[1] if plan.splits == splits]


def one_per_engine(gpu, format, splits=1, use="forward"):
    plans = possible_plans(gpu, format, splits, use)
    return {plan.engine: plan for plan in reversed(plans)}.values()


def is_within(y, expected, bound):
    """All of y in L2, and each element within six times that of its row's typical one."""
    errors, typical = (y - expected).abs(), expected.square().mean(-1, keepdim=True).sqrt()
    return (
        y.shape == expected.shape
        and bool(errors.norm() <= bound * expected.norm())
        and bool((errors <= bound * (6 * typical + expected.abs())).all())
    )


def is_rounded(y, expected):
    """Every element is the float64 result, to the rounding of its type and of FP32 sums."""
    scale = expected.square().mean(-1, keepdim=True).sqrt()
    bound = expected.abs() * torch.finfo(y.dtype).eps / 2 + 2e-5 * scale
    return y.shape == expected.shape and bool(((y.double() - expected).abs() <= bound).all())


class Matmul:
    def __init__(self, gpu, format, tokens, rows, columns, dtype, bias=True):
        self.gpu, self.format = gpu, format
        self.data, self.scales = random_canonical(format, rows, columns)
        self.packed = gpu.pack(self.data, format, columns)
        self.x = torch.randn(tokens, columns).to(dtype)
        self.bias = torch.randn(rows).to(dtype) if bias else None

    def multiply(self):
        weight = self.packed, self.scales, self.bias, self.format, len(self.data), self.x.shape[1]
        return self.gpu.linear(self.x, *weight)

    def run(self, plan=None):
        with self.gpu.forcing(plan) if plan else nullcontext():
            return self.multiply()

    def expected(self):
        return reference.linear(self.x.double(), self.data, self.scales, self.bias, self.format)

    def is_right(self, y):
        if self.format in GGML and y.dtype in ROUNDED_WEIGHTS:
            return is_within(y, self.expected(), ROUNDED_WEIGHTS[y.dtype])
        return is_rounded(y, self.expected())


class Backward(Matmul):
    """A gradient times the weight or, with `experts`, times those of a stack."""

    def __init__(self, gpu, format, tokens, rows, columns, dtype, experts=0):
        self.gpu, self.format, self.sizes = gpu, format, (rows, columns)
        self.data, self.scales = random_canonical(format, *[experts] * (experts > 0), rows, columns)
        self.packed = gpu.pack(self.data, format, columns)
        self.ids = torch.randint(-1, experts, (tokens, 2)) if experts else None
        self.x = torch.randn(tokens, *[2] * (experts > 0), rows).to(dtype)

    def multiply(self):
        weight = self.packed, self.scales, self.format, *self.sizes
        return self.gpu._backward_product(self.x, self.ids, *weight)

    def expected(self):
        weight = self.data, self.scales, self.format, self.sizes[1], torch.float64
        values, grad = reference.dequantize(*weight), self.x.double()
        if self.ids is None:
            return grad @ values
        return (grad[..., None, :] @ values[self.ids])[..., 0, :] * (self.ids != -1)[..., None]

    def is_right(self, y):
        return is_within(y, self.expected(), ROUNDED_WEIGHTS.get(y.dtype, 1e-3))


class Experts(Matmul):
    """moe_matmul, with skewed ids and some -1."""

    def __init__(self, gpu, format, tokens, experts, rows, columns, dtype=torch.float16, top_k=2):
        self.gpu, self.format = gpu, format
        self.data, self.scales = random_canonical(format, experts, rows, columns)
        self.packed = gpu.pack(self.data, format, columns)
        self.x = torch.randn(tokens, columns).to(dtype)
        self.ids = (torch.rand(tokens, top_k).square() * (experts + 1)).long() - 1
        self.ids[0, 0] = experts - 1

    def multiply(self):
        weight = self.packed, self.scales, self.format, self.data.shape[1], self.x.shape[-1]
        return self.gpu.moe_matmul(self.x, self.ids, *weight)

    def expected(self):
        return reference.moe_matmul(self.x.double(), self.ids, self.data, self.scales, self.format)
