"""The use of torch.cuda in recording a graph: on a GPU, and against a stand-in that has its API."""

import gc
from unittest import mock

import pytest
import torch
from support import needs_cuda

from torchqkern._backends.cuda import graphs

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def cuda(monkeypatch):
    stand_in = mock.MagicMock()
    stand_in.CUDAGraph.side_effect = lambda: mock.create_autospec(GRAPH, instance=True)
    stand_in.default_generators = [mock.create_autospec(torch.Generator, instance=True)]
    monkeypatch.setattr(graphs, "torch", mock.Mock(cuda=stand_in, OutOfMemoryError=MemoryError))
    monkeypatch.setattr(graphs, "_idle", type(graphs._idle)(list))
    return stand_in


GRAPH = torch.cuda.CUDAGraph


def test_a_stream_and_pool_serve_one_graph_at_a_time_and_then_the_next(cuda):
    results = iter(range(100))
    first, replay = graphs.record(results.__next__, DEVICE)
    assert (first, replay(), replay()) == (0, 1, 1)
    _, other = graphs.record(results.__next__, DEVICE)
    assert cuda.Stream.call_count == 2
    del replay, other
    for _ in range(5):
        graphs.record(results.__next__, DEVICE)
    assert cuda.Stream.call_count == 2


def test_a_failed_capture_keeps_the_result_and_gives_the_generator_back(cuda):
    run = mock.Mock(side_effect=["right", RuntimeError("not permitted\nand more")])
    with pytest.raises(graphs.NotRecordable, match=r"^not permitted$") as caught:
        graphs.record(run, DEVICE)
    generator = cuda.default_generators[0]
    generator.graphsafe_set_state.assert_called_with(generator.graphsafe_get_state())
    assert caught.value.result == "right" and not graphs._capturing.locked()


class OutOfMemoryError(RuntimeError):
    pass


def test_a_capture_that_lacks_memory_gets_the_allocators_cache_or_is_given_up(cuda):
    graphs.torch.OutOfMemoryError = full = OutOfMemoryError
    first, replay = graphs.record(mock.Mock(side_effect=[1, full(), 2]), DEVICE)
    assert (first, replay(), cuda.empty_cache.call_count) == (1, 2, 1)
    with pytest.raises(graphs.NotRecordable) as caught:
        graphs.record(mock.Mock(side_effect=["right", full(), full()]), DEVICE)
    assert caught.value.result == "right"


def test_no_garbage_is_collected_during_a_capture(cuda):
    first, replay = graphs.record(gc.isenabled, DEVICE)
    assert (first, replay(), gc.isenabled()) == (True, False, True)


@needs_cuda
def test_recording_again_and_again_takes_no_more_memory():
    x, reserved = torch.ones(1 << 20, device=DEVICE), []
    for step in range(6):
        _, replay = graphs.record(lambda: 2 * x, DEVICE)
        x.fill_(step)
        assert (replay() == 2 * step).all()
        del replay
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


@needs_cuda
def test_sampling_goes_on_after_a_failed_capture():
    x = torch.ones(4, device=DEVICE)
    with pytest.raises(graphs.NotRecordable):
        graphs.record(lambda: x.sum().item(), DEVICE)
    assert 0 <= torch.multinomial(x, 1).item() < 4
