"""paged_attention's key_mask, against attention by its definition."""

import itertools

import pytest
import torch
from support import assert_near, assert_same, band, dense_attention, error_of

from torchqkern import reference

ops = torch.ops.torchqkern

# (queries, keys, hidden positions at the start)
SEQUENCES = [(1, 300, 170), (0, 9, 0), (21, 40, 25), (2, 70, 0), (1, 5, 5)]
BLOCK, WIDTH = 16, 19


def paged_call(dtype=torch.float32, window=0):
    """The arguments before key_mask, a key_mask whose hidden rows hold NaN, and the result."""
    queries, lengths, padding = zip(*SEQUENCES, strict=True)
    starts = [0, *itertools.accumulate(queries)]
    query = torch.randn(starts[-1], 4, 32).to(dtype)
    rows = torch.randn(2, len(SEQUENCES), 2, WIDTH * BLOCK, 32).half()
    positions = torch.arange(WIDTH * BLOCK)
    seen = (torch.rand(len(SEQUENCES), len(positions)) > 0.2) & (
        positions >= torch.tensor(padding)[:, None]
    )
    expected = [
        dense_attention(
            query[start : start + count].transpose(0, 1),
            *rows[:, n, :, :length],
            band(count, length, window or None) & seen[n, :length],
            scale=0.2,
        ).transpose(0, 1)
        for n, (start, count, length) in enumerate(zip(starts, queries, lengths, strict=False))
    ]
    rows = rows.masked_fill(~seen[:, None, :, None], torch.nan)
    pools = rows.unflatten(3, (WIDTH, BLOCK)).transpose(2, 3).flatten(1, 2)
    table = torch.arange(len(SEQUENCES) * WIDTH).view(-1, WIDTH)
    paging = table, torch.tensor(starts), torch.tensor(lengths)
    arguments = query, *pools, "f16", "f16", *paging, None, 0.2, 0.0, window
    return arguments, seen[:, : max(lengths)], torch.cat(expected)


@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, 0), (torch.float16, 33)], ids=str)
def test_hidden_positions_have_no_effect(backend, dtype, window):
    arguments, seen, expected = paged_call(dtype, window)
    output, logsumexp = ops.paged_attention(*arguments, seen)
    assert_near(output, expected)
    assert (output[-1] == 0).all() and (logsumexp[-1] == -torch.inf).all()
    assert_same(ops.paged_attention(*arguments, seen.T.contiguous().T), (output, logsumexp))


def test_the_reference():
    arguments, seen, expected = paged_call()
    assert_near(reference.paged_attention(*arguments, seen)[0], expected)


def test_tracing_and_autocast():
    arguments, seen, expected = paged_call()
    torch.library.opcheck(ops.paged_attention, (*arguments, seen), test_utils="test_faketensor")
    with torch.autocast("cpu", torch.bfloat16):
        output, _ = ops.paged_attention(*arguments, key_mask=seen)
    assert output.dtype == torch.bfloat16
    assert_near(output, expected)


def test_a_mask_that_does_not_fit_is_refused():
    arguments, seen, _ = paged_call()
    for mask, words in [
        (seen.float(), "key_mask must be bool"),
        (seen[1:], "key_mask must have shape (5, positions)"),
        (seen[:, 1:], "299 positions of a row of block_table and of any key_mask, got 300"),
    ]:
        assert words in error_of(ops.paged_attention, *arguments, mask)
