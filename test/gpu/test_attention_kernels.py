"""The attention kernels on tensor cores, and their splits, against float64."""

import math
from dataclasses import replace
from itertools import accumulate, product

import pytest
import torch
from attention_op_support import stored_rows
from attentions import Attention, is_near, tilings
from matmuls import both_halves, skip_if_absent
from support import DTYPES, assert_same, every_dtype, every_kv_format

from torchqkern import reference
from torchqkern._formats import KV, KV_BLOCK_BYTES
from torchqkern.cli._check import relative_error

NAMES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
both_kernels = pytest.mark.parametrize("queries", [2, 37], ids=["decode", "prefill"])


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
    formats = ("q8_0", "q5_1") if quantized else (NAMES[dtype],) * 2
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


@both_halves
def test_every_pairing_of_formats(gpu, dtype):
    for formats in product(KV, repeat=2):
        case = Attention(gpu, 2, 33, 64, dtype, formats, heads=(2, 1))
        assert case.is_right(case.run()), formats


@every_kv_format
def test_every_code_of_a_stored_row(gpu, format):
    """With one key the output is the value, which the kernel has rounded once."""
    value = torch.randn(1, 8, 1, 64)
    case = Attention(gpu, 1, 1, 64, torch.float16, ("f16", format), heads=(8, 8))
    case.cache[1] = stored_rows(value, format)
    if format in KV_BLOCK_BYTES:
        case.cache[1].view(16, -1)[:, 4:].random_()
    assert_same(case.run()[0], reference.kv_read(case.cache[1], format, torch.float16))


@both_kernels
@pytest.mark.parametrize("format", ["f16", "bf16", "f32", "q8_0", "q4_1"])
def test_padded_heads_read_nothing_past_the_end(gpu, queries, format):
    dims = [32, 96, 192, 160] if format in KV_BLOCK_BYTES else [1, 7, 80, 72, 129, 20]
    for dim, value_dim in zip(dims, reversed(dims), strict=True):
        case = Attention(gpu, queries, 45, dim, torch.float16, (format, format), value_dim, (2, 1))
        assert case.is_right(case.run()), (dim, value_dim)


@every_dtype
@pytest.mark.parametrize("causal", ["upper_left", "lower_right"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 9), (3, 400), (90, 150)])
def test_alignments_windows_and_batches(gpu, dtype, causal, queries, keys):
    for window in (0, 1, 70):
        options = {
            "causal": causal,
            "window": window,
            "heads": (2, 2 if keys < 99 else 1),
            "batch": 2,
        }
        case = Attention(gpu, queries, keys, 16, dtype, (NAMES[dtype],) * 2, **options)
        assert case.is_right(case.run()), window


@every_dtype
@pytest.mark.parametrize("splits", [2, 9, 150])
def test_splits_merge_even_where_some_have_no_keys(gpu, dtype, splits):
    plan = gpu.attention_plans()[1][-1] if dtype == torch.float32 else tilings(gpu, 64)[-1]
    case = Attention(gpu, 2, 450, 30, dtype, heads=(2, 1), sinks=torch.tensor([-math.inf, 3]))
    case.options["mask"] = torch.arange(450) > torch.tensor([[200], [450]])
    run_if_it_fits(case, replace(plan, splits=splits))


@both_kernels
@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES], ids=str)
def test_masks_broadcast_by_strides(gpu, queries, dtype):
    case = Attention(gpu, queries, 70, 8, torch.float16, ("f16", "f16"), heads=(2, 1), batch=2)
    full = torch.randn(2, 2, queries, 70)
    full[full < -1] = -math.inf
    full = full > -math.inf if dtype == torch.bool else full.to(dtype)
    for mask in [full[:, :1, :1], full[0, :, :1], full[0, 0, :, :1], full.mT.contiguous().mT]:
        case.options["mask"] = mask
        assert case.is_right(case.run()), mask.shape


@both_kernels
@both_halves
@pytest.mark.parametrize("format", ["f16", "bf16", "q8_0"])
def test_nan_shows_in_the_rows_that_see_it_alone(gpu, queries, dtype, format):
    case = Attention(
        gpu,
        queries,
        100,
        32,
        dtype,
        (format, format),
        heads=(2, 1),
        causal="lower_right",
        softcap=20,
    )
    expected = case.run()[0]
    expected[:, :, -1] = math.nan
    for poisoned in range(2):
        case.cache = [rows.clone() for rows in case.clean]
        case.cache[poisoned][:, :, -1] = 255 if format == "q8_0" else math.nan
        assert_same(case.run()[0], expected)
    case.hide_and_poison(torch.arange(100) % 7 == 3)
    assert case.is_right(case.run())


def column(*values, dtype):
    return torch.tensor(values, dtype=dtype).view(1, 1, -1, 1)


@both_kernels
@both_halves
def test_faults_of_other_libraries(gpu, queries, dtype):
    def output(key, value, query=0, **options):
        case = Attention(gpu, queries, 1, 1, dtype, (NAMES[dtype],) * 2, heads=(2, 1), **options)
        case.query.fill_(query)
        case.cache = column(*key, dtype=dtype), column(*value, dtype=dtype)
        return case.run()[0].float().unique().tolist()

    for hidden in (torch.tensor([False, False]), torch.full((2,), -math.inf)):
        assert output([0, 0], [1, 3], mask=hidden) == [0]
    for kind in DTYPES:
        assert output([0, 0], [1, 3], mask=torch.full((2,), torch.finfo(kind).min, dtype=kind)) == [
            2
        ]
    assert output([100, 0], [1, 0], 1, softcap=1) == [pytest.approx(0.7311, abs=4e-3)]
    assert output([100, 0], [1, 0], 1, softcap=1, mask=torch.tensor([True, False])) == [1]
    assert output([0] * 4096, [1000] * 4096) == [1000]
    assert output([6e4, -6e4], [5, 7], 6e4, scale=1e20) == [5]


# (queries, keys)
SEQUENCES = {
    "mixed": [(1, 1), (1, 300), (0, 9), (70, 70), (3, 130), (0, 0), (1, 32)],
    "decode": [(1, 300), (1, 1), (1, 65)],
}


def paged(sequences, format, dtype, block_size, window):
    """paged_attention's arguments. The table names only blocks that some query sees."""
    counts = [math.ceil(keys / block_size) for _, keys in sequences]
    pools = [stored_rows(torch.randn(sum(counts), 2, block_size, dim), format) for dim in (64, 32)]
    table = torch.full((len(sequences), max(counts)), -1)
    for row, (queries, keys), blocks in zip(
        table, sequences, torch.randperm(sum(counts)).split(counts), strict=True
    ):
        first = max(keys - queries - window + 1, 0) // block_size if window else 0
        row[first : len(blocks)] = blocks[first:] if queries else -1
    starts = torch.tensor([0, *accumulate(queries for queries, _ in sequences)])
    lengths = torch.tensor([keys for _, keys in sequences], dtype=torch.int32)
    query = torch.randn(starts[-1], 4, 64).to(dtype)
    return [
        query,
        *pools,
        format,
        format,
        table.mT.contiguous().mT,
        starts,
        lengths,
        torch.randn(4),
        0.2,
        3.0,
        window,
    ]


@every_dtype
@pytest.mark.parametrize("sequences", SEQUENCES)
@pytest.mark.parametrize(
    ("format", "block_size", "window"), [("q8_0", 7, 0), ("bf16", 16, 50), ("iq4_nl", 256, 1)]
)
def test_paged_attention(gpu, dtype, sequences, format, block_size, window):
    query, *rest = paged(SEQUENCES[sequences], format, dtype, block_size, window)
    assert is_near(
        gpu.paged_attention(query, *rest), reference.paged_attention(query.double(), *rest)
    )


@pytest.mark.parametrize(
    ("position", "index", "value"),
    [
        (5, (1, 0), 10**6),
        (5, (1, 0), -1),
        (6, 0, 1),
        (6, 2, 80),
        (6, 3, -5),
        (6, -1, 75),
        (7, 1, 10**6),
        (7, 3, 69),
    ],
)
def test_wrong_paging_is_an_assertion_and_no_stray_read(emulator, position, index, value):
    emulator.use("H100")
    arguments = paged(SEQUENCES["mixed"], "q8_0", torch.float16, 16, 0)
    arguments[position][index] = value
    with pytest.raises(RuntimeError, match=r"assertion: (block_table|query_starts) must"):
        emulator.paged_attention(*arguments)


@pytest.mark.parametrize("format", KV_BLOCK_BYTES)
@every_dtype
def test_appending_quantizes_as_well_as_the_cpu(gpu, format, dtype):
    skip_if_absent(gpu, dtype)
    rows = (torch.randn(2, 5, 3, 96) * torch.rand(96) + 0.2).to(dtype).transpose(1, 2)
    before = stored_rows(torch.randn(2, 3, 9, 96), format)
    cache = before.clone()
    gpu.kv_write(cache[:, :, 4:], rows, format)
    assert_same(cache[:, :, :4], before[:, :, :4])
    ours, best = (
        relative_error(reference.kv_read(x, format), rows)
        for x in (cache[:, :, 4:], stored_rows(rows, format))
    )
    assert ours <= 1.002 * best


@pytest.mark.parametrize("slot", [12, -2, 2**32])
def test_a_wrong_slot_is_an_assertion(emulator, slot):
    emulator.use("H100")
    with pytest.raises(RuntimeError, match="assertion: slots must be"):
        emulator.kv_write_slots(
            torch.zeros(3, 2, 4, 8), torch.ones(2, 2, 8), torch.tensor([0, slot]), "f32"
        )
