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


def possible_plans(gpu, format, splits):
    """One plan for each tiling that the GPU can run."""
    return [plan for plan in gpu.plans(0, format, 64, 4096, 1)[1] if plan.splits == splits]


def one_per_engine(gpu, format, splits=1):
    return {plan.engine: plan for plan in reversed(possible_plans(gpu, format, splits))}.values()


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
        return is_rounded(y, self.expected())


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
