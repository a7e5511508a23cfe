"""The attention kernels on tensor cores, and their splits, against float64."""

import math
from dataclasses import replace

import pytest
import torch
from attention_op_support import both_kernels, stored_rows
from attentions import Attention, tilings
from matmuls import both_halves
from support import DTYPE_NAMES, assert_same, every_dtype, every_kv_format

from torchqkern import reference
from torchqkern._formats import KV_BLOCK_BYTES


def run_if_it_fits(case, plan):
    """A smaller card than the emulated one lacks the shared memory for some."""
    try:
        results = case.run(plan)
    except RuntimeError as error:
        if "does not fit" not in str(error) or case.gpu.level(0) == "sm90a":
            raise
    else:
        assert case.is_right(results), plan


@both_halves
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("quantized", [False, True])
def test_every_tiling_with_every_option(gpu, dtype, dim, quantized):
    formats = ("q8_0", "q5_1") if quantized else (DTYPE_NAMES[dtype],) * 2
    for plan, splits in zip(tilings(gpu, dim), [1, 3, 2], strict=False):
        queries, keys = plan.rows // 3 + 2, 3 * plan.keys + 5
        options = {
            "causal": "lower_right",
            "window": 2 * plan.keys + 20,
            "softcap": 2,
            "sinks": torch.randn(3),
        }
        case = Attention(gpu, queries, keys, dim, dtype, formats, heads=(3, 1), **options)
        run_if_it_fits(case, replace(plan, splits=splits))
        case.options = {"mask": torch.randn(3, queries, keys).to(dtype), "scale": -0.1}
        run_if_it_fits(case, plan)


@every_kv_format
def test_every_code_of_a_stored_row(gpu, format):
    """With one key the output is the value, which the kernel has rounded once."""
    value = torch.randn(1, 8, 1, 64)
    case = Attention(gpu, 1, 1, 64, torch.float16, ("f16", format), heads=(8, 8))
    case.cache[1] = stored_rows(value, format)
    if format in KV_BLOCK_BYTES:
        case.cache[1].view(16, -1)[:, 4:].random_()
    assert_same(case.run()[0], reference.kv_read(case.cache[1], format, torch.float16))


@every_dtype
@pytest.mark.parametrize("splits", [2, 9, 150])
def test_splits_merge_even_where_some_have_no_keys(gpu, dtype, splits):
    plan = gpu.attention_plans()[1][-1] if dtype == torch.float32 else tilings(gpu, 64)[-1]
    case = Attention(gpu, 2, 450, 30, dtype, heads=(2, 1), sinks=torch.tensor([-math.inf, 3]))
    case.options["mask"] = torch.arange(450) > torch.tensor([[200], [450]])
    run_if_it_fits(case, replace(plan, splits=splits))


@both_kernels
@both_halves
@pytest.mark.parametrize("format", ["f16", "bf16", "q8_0"])
def test_hidden_rows_of_nan_stay_out_of_the_tensor_cores(gpu, queries, dtype, format):
    options = {"heads": (2, 1), "causal": "lower_right", "softcap": 20}
    case = Attention(gpu, queries, 100, 32, dtype, (format, format), **options)
    case.hide_and_poison(torch.arange(100) % 7 == 3)
    assert case.is_right(case.run())


@pytest.mark.parametrize("softcap", [0, 20])
def test_a_key_that_an_fp16_query_cannot_hold_gives_nan_and_no_wrong_number(gpu, softcap):
    case = Attention(gpu, 2, 40, 32, torch.float16, ("q8_0", "f16"), softcap=softcap)
    keys = torch.randn(1, 2, 40, 32)
    keys[0, 0, 7, 3], case.query[..., 3] = 1e5, -1e-5  # whose product is small
    case.cache[0] = stored_rows(keys, "q8_0")
    output, _ = case.run()
    assert output[:, :2].isnan().all() and output[:, 2:].isfinite().all()
