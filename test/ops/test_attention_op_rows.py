"""The ops that write, read and rotate rows of keys and values, on every back end."""

import math

import pytest
import torch
from attention_op_support import (
    ops,
    random_rows,
    stored_rows,
)
from backends import large, swept_kv_formats, with_bad_indices
from support import DTYPES, assert_same, before_guard_page, every_dtype, every_kv_format, threads

from torchqkern import reference
from torchqkern._formats import KV_BLOCK_BYTES, KV_DTYPES
from torchqkern.cli._check import relative_error


def head_sizes(format):
    return [32, 96, 576] + ([1, 7, 80] if format in KV_DTYPES else [])


def written(rows, format):
    cache = stored_rows(torch.zeros(*rows.shape[:-1], 1, rows.shape[-1]), format)[..., 0, :]
    ops.kv_write(cache, rows.contiguous(), format)
    return cache


def round_trip(rows, format):
    return ops.kv_read(written(rows, format), format, torch.float32)


@every_kv_format
def test_write_fills_a_view_as_quantize_would(format, backend):
    for dtype, dim in backend.combinations(backend.dtypes, head_sizes(format)):
        count = backend.pick(5, 2)
        sizes = torch.rand(dim) * 10 ** (2 * torch.randn(2, count, 3, 1)).clamp(max=3)
        rows = (torch.randn(2, count, 3, dim) + 0.2) * sizes
        rows = before_guard_page(rows.to(dtype)).transpose(1, 2)
        cache = before_guard_page(random_rows(format, 2, 3, 4 + count, dim))
        before, best = cache.clone(), stored_rows(rows, format)
        ops.kv_write(cache[:, :, 4:], rows, format)
        assert_same(cache[:, :, :4], before[:, :, :4])
        if backend.writes_the_bytes_of_quantize or format in KV_DTYPES:
            assert_same(cache[:, :, 4:], best)
        ours, least = (reference.kv_read(x, format) for x in (cache[:, :, 4:], best))
        assert relative_error(ours, rows) <= 1.002 * relative_error(least, rows)


@pytest.mark.parametrize(
    "shape", [(), (0,), (3, 0), (2, 1, 3, 2, 2), pytest.param((2, 3, 2, 70), marks=large)], ids=str
)
def test_any_leading_shape_at_odd_addresses(shape, backend):
    rows = torch.randn(*shape, 64, 2)[..., 0]
    cache = torch.empty(*shape, 37, dtype=torch.uint8)[..., 1:]
    with threads(3):
        ops.kv_write(cache, rows, "q4_0")
    assert_same(cache.reshape(-1, 36), written(rows.reshape(-1, 64), "q4_0"))
    assert_same(ops.kv_read(cache, "q4_0", torch.float32), reference.kv_read(cache, "q4_0"))


@swept_kv_formats
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_write_slots(format, index_dtype, backend):
    pool, rows = before_guard_page(random_rows(format, 3, 2, 4, 64)), torch.randn(6, 2, 64)
    slots = [11, -1, 0, 5, -1, 4]
    expected = pool.clone()
    for slot, row in zip(slots, written(rows, format), strict=True):
        if slot >= 0:
            expected[slot // 4, :, slot % 4] = row
    ops.kv_write_slots(pool, rows, torch.tensor(slots, dtype=index_dtype), format)
    assert_same(pool, expected)


@with_bad_indices
@pytest.mark.parametrize("format", ["bf16", "q5_0"])
@pytest.mark.parametrize("bad", [12, -2, 2**32])
def test_a_slot_outside_the_pool_writes_nothing(format, bad, backend):
    pool, rows = random_rows(format, 3, 2, 4, 64), torch.randn(2, 2, 64)
    expected = pool.clone()
    with backend.refusing("slots must be", "slots must be"):
        ops.kv_write_slots(pool, rows, torch.tensor([bad, -1]), format)
    assert_same(pool, expected)


def test_the_cpu_refuses_a_repeated_slot():
    pool = torch.zeros(3, 2, 4, 8)
    with pytest.raises(RuntimeError, match="slots must be"):
        ops.kv_write_slots(pool, torch.ones(2, 2, 8), torch.tensor([0, 0]), "f32")
    assert not pool.any()


@every_kv_format
def test_read_is_exact(format, backend):
    for dtype, dim in backend.combinations(DTYPES, head_sizes(format)):
        cache = before_guard_page(random_rows(format, 2, 7, 3, dim)).transpose(1, 2)[:, :, 1:]
        assert_same(ops.kv_read(cache, format, dtype), reference.kv_read(cache, format).to(dtype))


@pytest.mark.parametrize("format", KV_BLOCK_BYTES)
def test_a_block_that_does_not_fit_reads_as_nan(format, backend):
    rows = torch.randn(backend.pick(40, 10), 96)
    expected = round_trip(rows, format)
    rows[1:10:2, 40] = torch.tensor([math.nan, math.inf, -math.inf, 1e9, -3e38])
    expected[1:10:2, 32:64] = math.nan
    assert_same(round_trip(rows, format), expected)


@pytest.mark.parametrize("format", ["f16", "bf16"])
def test_a_number_that_overflows_reads_as_nan(format, backend):
    dtype = KV_DTYPES[format]
    largest = torch.tensor(torch.finfo(dtype).max)
    bits = largest.view(torch.int32) + torch.arange(0, 1 << 16, 1 << 8, dtype=torch.int32)
    near = torch.cat([bits, bits - 1]).view(torch.float32).view(2, -1)
    cast = near.to(dtype).float()
    assert cast.isinf().any() and cast.isfinite().any()
    assert_same(round_trip(-near, format), -cast.where(cast.isfinite(), math.nan))
    special = torch.tensor([math.inf, -math.inf, math.nan, 1])
    assert_same(round_trip(special, format), special)


@every_kv_format
def test_every_size_comes_back_near_or_as_nan(format, backend):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-44, 38, backend.pick(500, 83))])[:, None]
    rows = (torch.rand(len(sizes), 32) * 2 - 1) * sizes
    back = round_trip(rows, format)
    assert back[sizes[:, 0] <= 65504].isfinite().all()
    assert (back.isnan() | ((back - rows).abs() <= 0.25 * sizes + 4e-6)).all()


@every_dtype
@pytest.mark.parametrize("dim", [1, 6, 80, 96, 512, 576])
def test_hadamard(dtype, dim, backend):
    x = before_guard_page(torch.randn(3, 2, dim).to(dtype)).transpose(0, 1)
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while dim % len(matrix) == 0:
        block = len(matrix)
        expected = (x.double().unflatten(-1, (-1, block)) @ matrix).flatten(-2)
        torch.testing.assert_close(ops.hadamard(x, block), expected.to(dtype))
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]) / math.sqrt(2), matrix)
