"""Launches every CUDA kernel on ragged shapes, for compute-sanitizer; see `make gpu`."""

from dataclasses import replace
from itertools import cycle

import torch

import torchqkern as tq
from torchqkern._backends import cuda
from torchqkern._formats import GGML, KV, KV_DTYPES, lookup, random_canonical
from torchqkern._weights.tensor import from_canonical
from torchqkern.cli import _check

KV_NAMES = {dtype: name for name, dtype in KV_DTYPES.items()}


def randn(device, dtype, *shape):
    """Each tensor is an allocation of its own."""
    return torch.randn(shape).to(device, dtype)


def weights(hooks, device, halves, format):
    # Long enough to go round every ring.
    block, ragged = lookup(format).block, 8 if format == "fp6_e3m2" else 3
    rows, columns = 37, 64 * 45 + ragged if block == 1 else (64 * 45 + 32) // block * block
    parts = random_canonical(format, rows, columns)
    weight = from_canonical(*parts, lookup(format), columns, torch.float32, torch.device(device))
    weight._canonical()
    torch.nn.functional.embedding(torch.tensor([rows - 1, 0], device=device), weight)
    for dtype in [*halves, torch.float32]:
        weight.dequantize(dtype)
        for tokens in (1, 3, 9):
            y = tq.linear(x := randn(device, dtype, tokens, columns).requires_grad_(), weight)
        torch.autograd.grad(y.sum(), x)
    for plan in hooks.plans(0, format, rows, columns, 1)[1]:
        if plan.splits in (1, 3):
            dtype = halves[plan.splits // 2 % len(halves)]
            with hooks.forcing(plan):
                tq.linear(
                    randn(device, dtype, plan.tokens + 1, columns),
                    weight,
                    randn(device, dtype, rows),
                )


def experts(device, halves):
    parts = [("q4_k", 96, 256), ("fp6", 96, 256), ("q5_0", 256, 96)]
    gate, up, down = (tq.quantize(torch.randn(5, *shape), f).to(device) for f, *shape in parts)
    for dtype in [*halves, torch.float32]:
        for tokens in (1, 41):
            x, ids = randn(device, dtype, tokens, 256), torch.randint(-1, 5, (tokens, 3)).to(device)
            tq.moe_matmul(x, gate, ids)
            tq.moe_ffn(x, (gate, up), down, ids, randn(device, dtype, tokens, 3))


def attention(hooks, device, halves):
    formats, dtypes = cycle(KV), cycle(halves)
    for plan in hooks.attention_plans()[1]:
        for splits in (1, 3):
            dim, pair = plan.dim - 32, (next(formats), next(formats))
            dtype = torch.float32 if plan.engine == "tf32" else next(dtypes)
            cache = tq.KVCache(
                1, 2, dim, *pair, rotate=not set(pair) <= {"f32", "f16", "bf16"}, device=device
            )
            cache.append(*(randn(device, dtype, 1, 2, 201, dim) for _ in range(2)))
            torch.empty(cache.keys.shape, device=device).copy_(cache.keys)
            query, mask = (
                randn(device, dtype, 1, 6, plan.rows // 3 + 1, dim),
                randn(device, dtype, 201) > -1,
            )
            cache.attend(query, softcap=5)
            try:
                with hooks.forcing(replace(plan, splits=splits)):
                    cache.attend(query, attn_mask=mask, window=150)
            except RuntimeError as error:
                if "does not fit" not in str(error):
                    raise
    for dtype in [*halves, torch.float32]:
        torch.ops.torchqkern.hadamard(randn(device, dtype, 3, 512), 128)
        pool = tq.PagedKVCache(2, 64, "q5_0", "f16", max_bytes=1 << 17, block_size=7, device=device)
        pool.append([0, 1], *(randn(device, dtype, 203, 2, 64) for _ in range(2)), [200, 3])
        pool.attend([0, 1], randn(device, dtype, 41, 4, 64), [40, 1])


def long_attention(device, halves):
    """Round the rings of the kernels for many rows, one token and gradients, with hidden NaNs."""
    for dim, dtype in zip((64, 128, 256), cycle(halves), strict=False):
        query = randn(device, dtype, 1, 2, 35, dim).requires_grad_()
        key, value = (randn(device, dtype, 1, 1, 270, dim).requires_grad_() for _ in range(2))
        mask = torch.arange(270, device=device)[None] != 32
        value.detach()[:, :, 32] = torch.nan
        tq.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).sum().backward()
        for format in ("q8_0", "q4_0", KV_NAMES[dtype]):
            cache = tq.KVCache(1, 1, dim, format, format, device=device)
            cache.append(key.detach(), key.detach())
            cache.attend(query.detach()[:, :, :1])


def layer(device):
    for name, check, formats in _check._checks(torch.device(device)):
        if name in ("decode", "rope_write", *_check.layer.CHECKS):
            for format in {"f16", "iq4_nl", "q5_1"} & set(formats):
                assert all(
                    error <= bound for _, error, bound in check(format, torch.device(device))
                )


def run(hooks, device, formats):
    halves = [torch.float16] + [torch.bfloat16] * (hooks.level(0) != "sm75")
    for format in formats:
        weights(hooks, device, halves, format)
    experts(device, halves)
    attention(hooks, device, halves)
    long_attention(device, halves)
    layer(device)


if __name__ == "__main__":
    widths = ["fp3_e1m1", "fp4_e2m1", "fp5_e2m2", "fp6_e3m2", "fp7_e4m2"]
    run(cuda.hooks(), "cuda", widths + [name for name in GGML if "cuda" in lookup(name).backends])
    torch.cuda.synchronize()
    print("ran every kernel")
