"""A random matmul with its float64 result, for the emulator or a real GPU."""

import pytest
import torch
from support import random_canonical

from torchqkern import reference

# One format of each width; the others differ from these in constants alone.
WIDTHS = ["fp3_e1m1", "fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp7_e4m2"]
both_halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])


def skip_if_absent(gpu, dtype):
    if dtype == torch.bfloat16 and gpu.level(0) == "sm75":
        pytest.skip("sm75 has no BF16")


def possible_plans(gpu, format, splits):
    """One plan for each tiling that the GPU can run."""
    return [plan for plan in gpu.plans(0, format, 64, 4096, 1)[1] if plan.splits == splits]


def one_per_engine(gpu, format, splits=1):
    return {plan.engine: plan for plan in reversed(possible_plans(gpu, format, splits))}.values()


class Matmul:
    def __init__(self, gpu, format, tokens, rows, columns, dtype, bias=True):
        skip_if_absent(gpu, dtype)
        self.gpu, self.format = gpu, format
        self.data, self.scales = random_canonical(format, rows, columns)
        self.packed = gpu.pack(self.data, format, columns)
        self.x = torch.randn(tokens, columns).to(dtype)
        self.bias = torch.randn(rows).to(dtype) if bias else None

    def run(self, plan=None):
        if plan is None:
            return self.gpu.linear(self.x, self.packed, self.scales, self.bias, self.format)
        with self.gpu.forcing(plan):
            return self.run()

    def expected(self):
        return reference.linear(self.x.double(), self.data, self.scales, self.bias, self.format)

    def is_right(self, y):
        """Every element is the float64 result, to the rounding of its type and of FP32 sums."""
        expected = self.expected()
        scale = expected.square().mean(-1, keepdim=True).sqrt()
        bound = expected.abs() * torch.finfo(y.dtype).eps / 2 + 2e-5 * scale
        return y.shape == expected.shape and bool(((y.double() - expected).abs() <= bound).all())
