"""The attention kernels on tensor cores, and their splits, against float64."""

import math
from dataclasses import replace

import pytest
import torch
from attention_op_support import both_kernels, stored_rows
from attentions import Attention, Paged, tilings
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


@every_dtype
@pytest.mark.parametrize("dim", [64, 128, 256, 576])
@pytest.mark.parametrize("quantized", [False, True])
def test_every_tiling_with_every_option(gpu, dtype, dim, quantized):
    formats = ("q8_0", "q5_1") if quantized else (DTYPE_NAMES[dtype],) * 2
    engine = "tf32" if dtype == torch.float32 else "mma"
    plans = tilings(gpu, dim, engine) + tilings(gpu, dim, "wgmma") * (engine == "mma")
    for plan, splits in zip(plans, [1, 3, 2, 1 + quantized], strict=False):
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
    plan = tilings(gpu, 64, "tf32" if dtype == torch.float32 else "mma")[-1]
    case = Attention(gpu, 2, 450, 30, dtype, heads=(2, 1), sinks=torch.tensor([-math.inf, 3]))
    case.options["mask"] = torch.arange(450) > torch.tensor([[200], [450]])
    for each in (plan, *tilings(gpu, 576, "fma") * (splits < 10)):
        run_if_it_fits(case, replace(each, splits=splits))


@both_kernels
@every_dtype
@pytest.mark.parametrize("format", ["f16", "bf16", "q8_0"])
def test_hidden_rows_of_nan_stay_out_of_the_tensor_cores(gpu, queries, dtype, format):
    options = {"heads": (2, 1), "causal": "lower_right", "softcap": 20}
    case = Attention(gpu, queries, 100, 32, dtype, (format, format), **options)
    case.hide_and_poison(torch.arange(100) % 7 == 3)
    assert case.is_right(case.run())


@pytest.mark.parametrize("softcap", [0, 20])
@pytest.mark.parametrize("queries", [2, 128])
def test_a_key_that_an_fp16_query_cannot_hold_gives_nan_and_no_wrong_number(gpu, softcap, queries):
    case = Attention(gpu, queries, 40, 32, torch.float16, ("q8_0", "f16"), softcap=softcap)
    keys = torch.randn(1, 2, 40, 32)
    keys[0, 0, 7, 3], case.query[..., 3] = 1e5, -1e-5  # whose product is small
    case.cache[0] = stored_rows(keys, "q8_0")
    output, _ = case.run()
    assert output[:, :2].isnan().all() and output[:, 2:].isfinite().all()


@pytest.mark.parametrize(("dim", "value_dim"), [(512, 512), (576, 512)])
@pytest.mark.parametrize("queries", [1, 9])
def test_large_heads_take_tensor_cores(gpu, dim, value_dim, queries):
    case = Attention(gpu, queries, 50, dim, torch.float16, ("f16", "q8_0"), value_dim, (8, 1))
    assert case.is_right(case.run())
    assert gpu.attention_plans()[0].engine == "mma"


# ---- Many rows: wgmma, and the expansion of a cache


def wgmma(gpu, dim, splits=1):
    if gpu.level(0) != "sm90a":
        pytest.skip("needs Hopper")
    return replace(tilings(gpu, dim, "wgmma")[0], splits=splits)


@both_halves
@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("kind", ["keys", "rows", "biases"])
def test_wgmma_keeps_hidden_nans_out_and_empty_rows_empty(gpu, dtype, dim, kind):
    formats, plan = (DTYPE_NAMES[dtype],) * 2, wgmma(gpu, dim)
    keys = 4 * plan.keys + 3
    case = Attention(gpu, 11, keys, dim - 8, dtype, formats, 40, (2, 1), batch=2, softcap=20)
    case.hide_and_poison((torch.arange(keys) % 7 == 3) & (torch.arange(keys) // plan.keys != 1))
    if kind != "keys":
        case.options["mask"] = case.options["mask"] & (torch.arange(11) != 4)[:, None]
    if kind == "biases":
        case.options["mask"] = torch.randn(11, keys).masked_fill(~case.options["mask"], -math.inf)
    assert case.is_right(case.run(plan))


@every_dtype
def test_a_nan_spoils_just_the_rows_that_see_it(gpu, dtype):
    case = Attention(gpu, 70, 70, 64, dtype, (DTYPE_NAMES[dtype],) * 2, causal="lower_right")
    clean, _ = case.run()
    case.cache = [case.cache[0], case.cache[1].index_fill(2, torch.tensor(50), math.nan)]
    output, _ = case.run()
    assert_same(output[:, :, :50], clean[:, :, :50])
    assert output[:, :, 50:].isnan().all()


def test_wgmma_takes_any_strides(gpu):
    plan = wgmma(gpu, 64)
    case = Attention(gpu, 9, 30, 61, torch.float16, ("f16", "f16"), 64, batch=2)
    case.clean[1] = case.clean[1].transpose(1, 2).contiguous().transpose(1, 2)
    assert case.is_right(case.run(plan))
    case.clean[1] = case.clean[1][:1].expand(2, -1, -1, -1)
    assert case.is_right(case.run(plan))


@pytest.mark.parametrize("formats", [("f16", "f16"), ("q4_0", "iq4_nl")])
@pytest.mark.parametrize("window", [0, 45])
def test_wgmma_over_pages(gpu, formats, window):
    case = Paged(gpu, [70, 0, 3], [290, 5, 3], 64, torch.float16, formats, 7, window=window)
    assert case.is_right(case.run(wgmma(gpu, 64, splits=1 + (window == 0))))


@pytest.mark.parametrize(("card", "engine"), [("H100", "wgmma"), ("A100", "mma")])
def test_a_cache_is_expanded_once_and_in_pieces(emulator, card, engine):
    options = {"heads": (6, 3), "causal": "lower_right", "window": 30}
    dense = Attention(emulator, 128, 170, 32, torch.float16, ("q8_0", "f16"), **options)
    paged = Paged(emulator, [128], [170], 32, torch.float16, ("q8_0", "f16"), heads=(6, 3))
    for case, budget, count in [(dense, 2 * 170 * 64, 2 * 2), (paged, 176 * 128, 3 * 3)]:
        emulator.use(card, scratch_budget=budget)
        emulator.call("simt_watch_launches", 1)
        assert case.is_right(case.run())
        assert len(emulator.call("simt_launches").split()) == count
        assert emulator.attention_plans()[0].engine == engine
    emulator.use(card, scratch_budget=1000)  # too little for one head
    assert dense.is_right(dense.run())


def test_wgmma_has_its_pages_and_lengths_checked(emulator):
    case = Paged(emulator, [5], [20], 64, torch.float16, ("f16", "f16"))
    case.rest[2][0, 1] = 99
    with pytest.raises(RuntimeError, match="assertion: block_table must name blocks"):
        case.run(wgmma(emulator, 64))
    case.rest[2][0, 1], case.rest[4][0] = 0, 4
    with pytest.raises(RuntimeError, match="assertion: query_starts must rise"):
        case.run(wgmma(emulator, 64))


# ---- One token


@both_halves
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("key", "value"), [(0, 0), (1, 1), (2, 2), (1, 2), (2, 0), (0, 1)])
def test_decoding_from_each_tuned_format(gpu, dtype, dim, key, value):
    """With pages that cut its steps short, a sequence of one key, and one that sees none."""
    names = DTYPE_NAMES[dtype], "q8_0", "q4_0"
    options = {"page": (16, 21, 150)[key], "heads": ((3, 1), (8, 2), (12, 1))[value]}
    formats = names[key], names[value]
    case = Paged(gpu, [1] * 3, [270, 1, 9], dim, dtype, formats, window=230 * value, **options)
    case.key_mask[2] = False
    splits = 2 if dim == 128 else 1
    run_if_it_fits(case, replace(tilings(gpu, dim, "decode")[0], splits=splits))


def test_decoding_where_a_sequence_has_two_queries_and_another_none(gpu):
    case = Paged(gpu, [0, 2, 1], [5, 40, 17], 64, torch.float16, ("q8_0", "q8_0"))
    assert case.is_right(case.run())
    assert gpu.attention_plans()[0].engine == "decode"


@pytest.mark.parametrize("size", [6e-4, 6e4])
@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_decoding_in_fp16_keeps_the_range_of_the_blocks(gpu, size, format):
    """Keys beyond FP16, and values whose scales times a weight are below it or near its top."""
    case = Attention(gpu, 1, 200, 64, torch.float16, (format, format), scale=1e-6)
    values = torch.rand(1, 2, 200, 64) * size
    case.clean[:] = (
        stored_rows(torch.randn(1, 2, 200, 64) * 1e5, format),
        stored_rows(values, format),
    )
    assert case.is_right(case.run())
    assert gpu.attention_plans()[0].engine == "decode"
