"""torch.ops.torchqkern.paged_attention on every back end."""

import itertools
import math

import pytest
import torch
from attention_op_support import attention, is_near, ops, rows_for
from backends import query_dtypes, with_bad_indices
from support import assert_same, before_guard_page, every_kv_format
from torch.utils._pytree import tree_map_only

from torchqkern import reference

# (queries, keys)
SEQUENCES = {
    "mixed": [(1, 1), (1, 300), (0, 9), (70, 70), (3, 130), (0, 0), (1, 32)],
    "decode": [(1, 300), (1, 1), (1, 65)],
}
LONG = [(1, 1), (1, 700), (0, 9), (40, 40), (3, 130), (0, 0), (21, 1100), (1, 32)]


def paged_inputs(sequences, formats, block_size, window=0, dtype=torch.float32):
    """The op's arguments by name. Entries of the table that no query sees are out of range."""
    counts = [math.ceil(keys / block_size) for _, keys in sequences]
    table = torch.tensor([-1, 2**30]).repeat(len(sequences), max(counts))[:, : max(counts)]
    owned = torch.randperm(sum(counts)).split(counts)
    for row, (queries, keys), blocks in zip(table, sequences, owned, strict=True):
        first = max(keys - queries - window + 1, 0) // block_size if window else 0
        if queries:
            row[first : len(blocks)] = blocks[first:]
    starts = torch.tensor([0, *itertools.accumulate(queries for queries, _ in sequences)])
    return {
        "query": torch.randn(starts[-1], 4, 64).to(dtype),
        "key_pool": rows_for(dtype, formats[0], sum(counts), 2, block_size, 64),
        "value_pool": rows_for(dtype, formats[1], sum(counts), 2, block_size, 32),
        "key_format": formats[0],
        "value_format": formats[1],
        "block_table": table,
        "query_starts": starts,
        "key_lengths": torch.tensor([keys for _, keys in sequences], dtype=torch.int32),
        "sinks": torch.randn(4),
        "scale": 0.2,
        "softcap": 3.0,
        "window": window,
    }


def expected_of(inputs):
    table = inputs["block_table"].clamp(0, len(inputs["key_pool"]) - 1)
    own = {"query": inputs["query"].double(), "block_table": table}
    return reference.paged_attention(*(inputs | own).values())


def paged(inputs):
    return ops.paged_attention(*inputs.values())


@query_dtypes
@pytest.mark.parametrize("sequences", SEQUENCES)
def test_unseen_blocks_need_not_exist(sequences, dtype, backend):
    pairs = [("q8_0", "q4_0"), ("bf16", "iq4_nl")]
    pages = [(1, 0), (7, 50), (32, 1), (256, 0)]
    for formats, (block_size, window) in backend.combinations(pairs, pages):
        inputs = paged_inputs(SEQUENCES[sequences], formats, block_size, window, dtype)
        results = paged(inputs)
        assert all(result.is_contiguous() for result in results)
        assert is_near(results, expected_of(inputs), backend.rounds_attention)


@query_dtypes
@pytest.mark.parametrize("sequences", SEQUENCES)
def test_the_output_is_rotated(sequences, dtype, backend):
    inputs = paged_inputs(SEQUENCES[sequences], ("q8_0", "q4_0"), 16, dtype=dtype)
    output, logsumexp = expected_of(inputs)
    results = paged(inputs | {"key_mask": None, "logit_offsets": None, "output_rotation": 16})
    assert results[0].dtype == dtype
    assert is_near(results, (reference.hadamard(output, 16), logsumexp), backend.rounds_attention)


def test_strided_tensors_and_either_type_of_index(backend):
    inputs = paged_inputs(SEQUENCES["decode"], ("q8_0", "q4_0"), 16)
    expected = paged(inputs)
    for index_dtype, arrange in [
        (torch.int64, lambda t: t.repeat_interleave(2, 0)[::2]),
        (torch.int32, lambda t: t.transpose(0, -1).contiguous().transpose(0, -1)),
    ]:
        for name in ("block_table", "query_starts", "key_lengths"):
            inputs[name] = inputs[name].to(index_dtype)
        assert_same(paged(tree_map_only(torch.Tensor, arrange, inputs)), expected)


@every_kv_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_gives_the_bits_of_attention_on_each_sequence_alone(format, dtype, isa):
    pages = itertools.product([1, 7, 32, 256], [0, 1, 50]) if format == "q8_0" else [(16, 0)]
    for block_size, window in pages:
        inputs = paged_inputs(LONG, (format, format), block_size, window, dtype)
        query, *pools = list(inputs.values())[:3]
        options = {name: inputs[name] for name in ("sinks", "scale", "softcap", "window")}
        queries, expected = query.split([count for count, _ in LONG]), []
        for own, (_, keys), row in zip(queries, LONG, inputs["block_table"], strict=True):
            blocks = row.clamp(0, len(pools[0]) - 1)
            cache = [pool[blocks].transpose(0, 1).flatten(1, 2)[None, :, :keys] for pool in pools]
            own = own.transpose(0, 1)[None]
            results = attention(own, *cache, (format, format), causal="lower_right", **options)
            expected.append([result[0].transpose(0, 1) for result in results])
        actual = paged(tree_map_only(torch.Tensor, before_guard_page, inputs))
        assert_same(actual, [torch.cat(parts) for parts in zip(*expected, strict=True)])


def test_no_sequences(backend):
    pool, none = torch.empty(0, 2, 16, 8), torch.empty(0, dtype=torch.int32)
    indices = none.view(0, 0), none.new_zeros(1), none
    output, logsumexp = ops.paged_attention(
        torch.empty(0, 4, 8), pool, pool, "f32", "f32", *indices, None, 1.0, 0.0, 0
    )
    assert (output.shape, logsumexp.shape) == ((0, 4, 8), (0, 4))


def three_sequences(dtype):
    inputs = paged_inputs([(1, 40), (2, 40), (1, 40)], ("q8_0", "q4_0"), 16, dtype=dtype)
    inputs["key_lengths"] = inputs["key_lengths"].long()
    return inputs


@with_bad_indices
@query_dtypes
@pytest.mark.parametrize(
    ("name", "value"),
    [("block_table", block) for block in (-1, 9, 10**6)]
    + [("key_lengths", length) for length in (0, 1, 49, 2**40)],
)
def test_a_bad_block_or_length_is_refused(name, value, dtype, backend):
    inputs = three_sequences(dtype)
    inputs[name][1] = value
    with backend.refusing(name, "(block_table|query_starts) must"):
        paged(inputs)


@with_bad_indices
@query_dtypes
@pytest.mark.parametrize(
    "starts",
    [[0, 1, 2**40, 4], [-5, 1, 3, 4], [1, 1, 3, 4], [0, 1, 0, 4], [0, 1, -5, 4], [0, 1, 3, 3]],
    ids=str,
)
def test_bad_query_starts_touch_nothing_outside_their_tensors(starts, dtype, backend):
    inputs = three_sequences(dtype)
    with backend.refusing("query_starts", "(block_table|query_starts) must"):
        paged(inputs | {"query_starts": torch.tensor(starts)})
