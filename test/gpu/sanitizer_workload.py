"""Launches every CUDA kernel on ragged shapes, for compute-sanitizer; see `make gpu`."""

import torch

import torchqkern as tq
from torchqkern import _cuda

hooks = _cuda.hooks()
halves = [torch.float16] + [torch.bfloat16] * (hooks.level(0) != "sm75")
launches = 0
for format in ["fp3_e1m1", "fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp7_e4m2"]:
    # Long enough to go round every ring; each tensor is an allocation of its own.
    rows, columns = 37, 64 * 45 + (8 if format == "fp6_e3m2" else 3)
    weight = tq.quantize(torch.randn(rows, columns), format).cuda()
    weight.cpu()
    for dtype in [*halves, torch.float32]:
        weight.dequantize(dtype)
        tq.linear(torch.randn(9, columns).to("cuda", dtype), weight)
    for plan in hooks.plans(0, format, rows, columns, 1)[1]:
        if plan.splits in (1, 3):
            dtype = halves[plan.splits // 2 % len(halves)]
            x, bias = torch.randn(plan.tokens + 1, columns), torch.randn(rows)
            with hooks.forcing(plan):
                tq.linear(x.to("cuda", dtype), weight, bias.to("cuda", dtype))
            launches += 1
torch.cuda.synchronize()
print(f"ran {launches} planned matmuls")
