"""tq.PagedKVCache."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_near, assert_same, band, dense_attention, every_kv_format

import torchqkern as tq

randn = torch.randn


def small_pool(blocks):
    """Blocks of four positions of one FP32 head of size 2."""
    return tq.PagedKVCache(1, 2, "f32", "f32", max_bytes=blocks * 64 + 63, block_size=4)


@every_kv_format
def test_one_call_gives_each_sequence_what_its_own_cache_does(format, isa):
    layout = {"value_dim": 64}
    pool = tq.PagedKVCache(2, 80, format, "q4_0", max_bytes=1 << 20, block_size=8, **layout)
    ids = ["a", 7, ("b", 1)]
    caches = [tq.KVCache(1, 2, 80, format, "q4_0", **layout) for _ in ids]
    options = {"scale": 0.2, "softcap": 4.0, "window": 21, "sinks": randn(4)}
    for counts in ([70, 1, 8], None, [0, 17, 3], None):
        split = counts or [1, 1, 1]
        tensors = [randn(sum(split), *shape) for shape in [(2, 80), (2, 64), (4, 80)]]
        tensors[0][..., 3] += 20
        pool.append(ids, *tensors[:2], counts)
        y = pool.attend(ids, tensors[2], counts, **options)
        parts = (x.transpose(0, 1)[None].split(split, 2) for x in (*tensors, y))
        for cache, key, value, query, output in zip(caches, *parts, strict=True):
            cache.append(key, value)
            torch.testing.assert_close(output, cache.attend(query, **options), rtol=0, atol=1e-5)
    for id, cache in zip(ids, caches, strict=True):
        for ours, theirs in zip(pool.gather(id), (cache.keys, cache.values), strict=True):
            assert_same(ours.dequantize(), theirs[0].dequantize())


def test_the_pool_stays_under_its_cap():
    pool = tq.PagedKVCache(8, 128, "q8_0", "q4_0", max_bytes=1_000_000)
    block_bytes = 8 * 32 * (136 + 72)
    assert (pool.total_blocks, pool.free_blocks, pool.nbytes) == (18, 18, 18 * block_bytes)


def test_a_full_cache_is_an_error_that_changes_nothing():
    pool, rows = small_pool(3), randn(7, 1, 2)
    pool.append(["a", "b"], rows, rows, [5, 2])
    before = pool.attend(["a", "b"], rows, [5, 2])
    with pytest.raises(tq.CacheFullError, match="need 2 more blocks, and 0 of 3 are free"):
        pool.append(["a", "new", "b"], -rows, -rows, [3, 1, 3])
    assert (pool.ids, pool.length("a"), pool.length("b")) == (["a", "b"], 5, 2)
    assert_same(pool.attend(["a", "b"], rows, [5, 2]), before)

    pool.free("a")
    assert "a" not in pool and pool.free_blocks == 2
    pool.append(["new"], -rows, -rows)
    assert_same(pool.gather("new")[0][0], -rows[:, 0])
    assert_same(pool.attend(["b"], rows[5:]), before[5:])


_IDS = st.integers(0, 3)
_STEPS = st.one_of(
    st.tuples(st.just("append"), st.dictionaries(_IDS, st.integers(0, 9))),
    st.tuples(st.just("crop"), st.tuples(_IDS, st.integers(-5, 5))),
    st.tuples(st.just("free"), _IDS),
)


@settings(max_examples=60)
@given(st.lists(_STEPS, min_size=8, max_size=30))
def test_any_history_agrees_with_plain_tensors(steps):
    pool, history = small_pool(8), {}

    def blocks(sequences):
        return sum(-(-len(rows) // 4) for rows in sequences.values())

    for step, argument in steps:
        if step == "append":
            ids, counts = list(argument), list(argument.values())
            rows = randn(sum(counts), 1, 2)
            pieces = dict(zip(ids, rows.split(counts or 1), strict=False))
            grown = {id: torch.cat([history.get(id, rows[:0]), pieces[id]]) for id in ids}
            if blocks(history | grown) > 8:
                with pytest.raises(tq.CacheFullError):
                    pool.append(ids, rows, -rows, counts)
            else:
                pool.append(ids, rows, -rows, counts)
                history |= grown
                outputs = pool.attend(ids, rows, counts).split(counts or 1)
                for id, count, y in zip(ids, counts, outputs, strict=False):
                    query, key = pieces[id].transpose(0, 1), history[id].transpose(0, 1)
                    if count:
                        expected = dense_attention(query, key, -key, band(count, key.shape[1]))
                        assert_near(y.transpose(0, 1), expected)
        elif step == "free" and argument in history:
            pool.free(argument)
            del history[argument]
        elif step == "crop" and argument[0] in history:
            id, length = argument
            if abs(length) <= len(history[id]):
                pool.crop(id, length)
                history[id] = history[id][:length]
        assert (pool.ids, pool.free_blocks) == (list(history), 8 - blocks(history))
        for id, rows in history.items():
            assert_same(pool.gather(id)[1], -rows.transpose(0, 1))


def test_threads_keep_their_own_sequences():
    pool = small_pool(4 * 50)

    def work(id):
        for _ in range(3):
            for _ in range(50):
                rows = torch.full((3, 1, 2), float(id))
                pool.append([id], rows, rows)
                assert (pool.attend([id], rows) - id).abs().max() < 1e-5
            assert (pool.gather(id)[0] == id).all()
            pool.crop(id, 5)
            pool.free(id)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as workers:
            list(workers.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert pool.free_blocks == pool.total_blocks


def interrupted(change, line):
    """Raises KeyboardInterrupt before that line of our code that `change` runs; tells if it did."""
    left = [line]

    def trace(frame, event, _):
        if "torchqkern/_kv" not in frame.f_code.co_filename:
            return None
        left[0] -= event == "line"
        if left[0] < 0:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        change()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize(
    ("change", "after"),
    [
        (lambda p: p.append([0, 1], *randn(2, 11, 1, 2), [6, 5]), {0: 15, 1: 5}),
        (lambda p: p.crop(0, 2), {0: 2}),
        (lambda p: p.free(0), {}),
    ],
)
def test_an_interrupt_anywhere_changes_all_or_nothing(change, after):
    rows, first = randn(9, 1, 2), small_pool(8)
    first.append([0], rows, rows)
    for line in range(10_000):
        pool = copy.deepcopy(first)
        was_interrupted = interrupted(lambda: change(pool), line)  # noqa: B023
        lengths = {id: pool.length(id) for id in pool.ids}
        assert lengths in ({0: 9}, after)
        assert pool.free_blocks == 8 - sum(-(-n // 4) for n in lengths.values())
        pool.append(["rest"], *torch.zeros(2, 4 * pool.free_blocks, 1, 2))
        if lengths:
            assert_same(pool.gather(0)[0][0, :2], rows[:2, 0])
        if not was_interrupted:
            break
    assert line > 10 and lengths == after


def test_a_backward_pass_is_an_error():
    pool, rows = small_pool(1), randn(2, 1, 2, requires_grad=True)
    with pytest.warns(UserWarning, match="no gradient flows"):
        pool.append([0], rows, rows)
    y = pool.attend([0], rows)
    with pytest.raises(NotImplementedError, match="paged attention has no gradient"):
        y.sum().backward()


ROWS = torch.ones(3, 1, 2)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: small_pool(0), "max_bytes must be at least 64, got 63"),
        (lambda p: p.append("abc", ROWS, ROWS), "ids must be a list"),
        (lambda p: p.append(list(torch.arange(3)), ROWS, ROWS), "ids must be a list"),
        (lambda p: p.append([0, 1, 0], ROWS, ROWS), "each sequence once"),
        (lambda p: p.append([0, 1], ROWS, ROWS), "counts must say how 2 sequences share 3"),
        (lambda p: p.append([0, 1], ROWS, ROWS, [1, 1]), "2 numbers that add up to 3"),
        (lambda p: p.append([0, 1], ROWS, ROWS, [4, -1]), "each of counts must be at least 0"),
        (lambda p: p.append([0], ROWS, ROWS, 3), "counts must be a list"),
        (lambda p: p.append([0], ROWS, ROWS[:2]), "must have shapes"),
        (lambda p: p.append([0], ROWS, ROWS.long()), "value must be float32"),
        (lambda p: p.attend([0], ROWS), "sequence 0 must have at most 2 queries"),
        (lambda p: p.attend([0], ROWS[0]), "query must have shape"),
        (lambda p: p.attend([1], ROWS), "no sequence has the id 1"),
        (lambda p: p.free(1), "no sequence has the id 1"),
        (lambda p: p.crop(0, 3), "length must be from -2 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_leave_the_cache_as_it_was(misuse, message):
    pool = small_pool(4)
    pool.append([0], ROWS[:2], ROWS[:2])
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        misuse(pool)
    assert (pool.ids, pool.length(0), pool.free_blocks) == ([0], 2, 3)
