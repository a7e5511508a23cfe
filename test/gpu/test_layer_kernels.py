"""The kernels around a decode step's products: one early launch each, and right in a replay."""

import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import test_recurrent_ops as recurrent
import torch
from attentions import Decoding
from simt.launches import Launch
from support import assert_same, every_dtype, every_kv_format
from test_layer_ops import SOUND, rope_arguments, write_arguments

ops = torch.ops.torchqkern


@every_dtype
@pytest.mark.parametrize("name", SOUND | recurrent.SOUND)
def test_each_op_is_one_launch_that_starts_early(emulator, name, dtype):
    for tokens in (1, 8):
        arguments = (SOUND | recurrent.SOUND)[name](dtype, tokens)
        with emulator.launches() as launches:
            getattr(ops, name)(*arguments)
        assert launches == [Launch(name, "early")]


@every_kv_format
def test_the_kv_ops_are_one_early_launch_in_every_format(emulator, format):
    rope = rope_arguments(torch.bfloat16, 2, 64, 64)
    pool, _, slots, *_ = rest = write_arguments(rope, (format, format))
    rows = torch.randn(2, 2, 64)
    with emulator.launches() as launches:
        ops.rope_write(*rope, *rest)
        ops.kv_write_slots(pool, rows, slots, format)
        ops.kv_read(pool, format, torch.float32)
    assert launches == [Launch(op, "early") for op in ("rope_write", "kv_write_slots", "kv_read")]


@every_dtype
@pytest.mark.parametrize("rotation", [0, 32])
def test_attention_is_one_launch_that_starts_early(emulator, dtype, rotation):
    case = Decoding(emulator, [300, 1], 32, dtype, rotation=rotation)
    with emulator.launches() as launches:
        results = ops.paged_attention(*case.arguments)
    assert launches == [Launch("paged_attention", "early")]
    assert emulator.attention_plans()[0].splits > 1
    assert case.is_right(results)


@pytest.mark.parametrize(
    ("dtype", "dim", "rotation", "heads"),
    [
        (torch.float16, 6, 2, (3, 1)),
        (torch.bfloat16, 96, 32, (20, 1)),
        (torch.float16, 128, 128, (4, 2)),
        (torch.float16, 256, 256, (2, 1)),
        (torch.float32, 512, 512, (2, 1)),
        (torch.float32, 576, 64, (2, 1)),
        (torch.float16, 64, 64, (40, 1)),  # too many rows to merge and rotate by themselves
    ],
)
def test_the_output_is_rotated_with_and_without_splits(gpu, dtype, dim, rotation, heads):
    case = Decoding(gpu, [3, 260], dim, dtype, rotation=rotation, heads=heads, capacity=1024)
    results = case.run()
    plan = gpu.attention_plans()[0]
    assert plan.splits > 1 and case.is_right(results)
    assert case.is_right(case.run(replace(plan, splits=1)))


@pytest.mark.parametrize("splits", [16, 17, 33])
def test_many_splits_merge_in_two_levels(gpu, splits):
    case = Decoding(gpu, [128 * splits, 200], 8, torch.float32, rotation=8, capacity=1 << 13)
    assert case.is_right(case.run())
    assert gpu.attention_plans()[0].splits >= splits


def test_splits_follow_the_lengths_and_not_the_capacity(gpu):
    """Other splits would round differently."""
    case = Decoding(gpu, [1400, 130], 8, torch.float32, capacity=1 << 14)
    output, _ = case.run()
    wide = gpu.attention_plans()[0]
    case.arguments[1:3] = (pool[:, :, :1400] for pool in case.arguments[1:3])
    assert_same(case.run()[0], output)
    assert wide.splits > gpu.attention_plans()[0].splits == 11
    assert not torch.equal(case.run(replace(wide, splits=10))[0], output)


@contextmanager
def recorded(emulator, name, arguments):
    """Gives what replays the op's launches on these very tensors, and returns its results."""
    emulator.call("simt_begin_graph", 1, 1)
    try:
        results = getattr(torch.ops.simt, name)(*arguments)
    finally:
        emulator.call("simt_end_graph")

    def replay():
        for result in results:
            result.fill_(math.nan if result.is_floating_point() else -1)
        emulator.call("simt_run_graph", 1)
        return tuple(result.clone() for result in results)

    try:
        yield replay
    finally:
        emulator.call("simt_destroy_graph", 1)
        emulator.call("simt_free_all")


@pytest.mark.parametrize("window", [0, 1100])
def test_a_recorded_attention_replays_at_any_length(emulator, window):
    """With a window, the table names one block over and over."""
    case = Decoding(emulator, [1, 1], 8, torch.float32, capacity=1200, window=window)
    with recorded(emulator, "paged_attention", case.arguments) as replay:
        for lengths in ([1200, 70], [1200, 1100], [2, 300], [3000 if window else 1150, 300]):
            case.lengths.copy_(torch.tensor(lengths))
            assert case.is_right(replay())


def test_a_recorded_route_replays_on_other_tokens(emulator):
    arguments = SOUND["route"](torch.float32, 2)
    tokens = torch.randn(3, 2, 64)
    expected = [emulator.route(x, *arguments[1:]) for x in tokens]
    with recorded(emulator, "route", arguments) as replay:
        for x, wanted in zip(tokens, expected, strict=True):
            arguments[0].copy_(x)
            assert_same(replay(), wanted)


def test_what_an_aborted_call_left_in_memory_is_not_counted(emulator):
    case = Decoding(emulator, [600, 600], 8, torch.float32)
    table = case.arguments[5] = torch.tensor([[0], [2]])
    emulator.call("simt_reuse_memory", 1)
    try:
        for seed in range(8):
            emulator.use("H100", seed)
            table[1] = 2  # the other sequence's blocks may have begun to arrive
            with pytest.raises(RuntimeError, match="block_table must"):
                case.run()
            table[1], case.arguments[0] = 1, torch.randn(2, 2, 8)
            assert case.is_right(case.run())
    finally:
        emulator.call("simt_reuse_memory", 0)
