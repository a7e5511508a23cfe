"""Records a function's kernels as a CUDA graph, cheaply enough to do so in every `generate`.

torch.cuda.graph would wait for the device and empty the allocator's cache each time.
"""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

Run = Callable[[], Any]
_capturing = threading.Lock()


class NotRecordable(Exception):
    """The function has run, and `result` is right, but no graph can hold it."""

    def __init__(self, reason: str, result: Any) -> None:
        super().__init__(reason)
        self.result = result


@contextmanager
def _no_collection() -> Iterator[None]:
    """A graph that is destroyed during a capture, as garbage may be, can make that fail."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _capture(run: Run, device: torch.device, pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
    """On the current stream."""
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[device.index]
    with _capturing, _no_collection():
        # Up to torch 2.11 at least, the generator that a capture begins with refuses all sampling
        # outside it: in other threads, and for good if the capture fails. So it gets a copy.
        shared = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(shared)
        try:
            result = run()
        finally:
            graph.capture_end()
    return graph, result


class _Lane:
    """A stream and a memory pool, for one graph at a time.

    Both are used again: each new stream would get a cuBLAS workspace, and torch keeps a dead
    graph's pool until the device is full.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = self.last_used = torch.cuda.Stream(device)
        with torch.cuda.stream(self.stream):
            # A pool lasts as long as some graph that has it.
            self.keeper, _ = _capture(lambda: torch.zeros(1, device=device), device, None)

    def capture(self, run: Run, device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
        """A capture can neither use nor free the allocator's cache, which a prompt may fill."""
        with suppress(torch.OutOfMemoryError):
            return _capture(run, device, self.keeper.pool())
        torch.cuda.empty_cache()
        return _capture(run, device, self.keeper.pool())


_idle: defaultdict[torch.device, list[_Lane]] = defaultdict(list)


def _take_lane(device: torch.device) -> _Lane:
    try:
        return _idle[device].pop()
    except IndexError:
        return _Lane(device)


def record(run: Run, device: torch.device) -> tuple[Any, Run]:
    """Runs the function, and gives its result and what replays it.

    Whatever is set up at first use is thus there before the capture, for the same stream. Each
    replay gives the same tensors, written anew.
    """
    with torch.cuda.device(device):
        lane, current = _take_lane(device), torch.cuda.current_stream()
        lane.stream.wait_stream(lane.last_used)
        lane.stream.wait_stream(current)
        try:
            with torch.cuda.stream(lane.stream):
                first = run()
                try:
                    graph, result = lane.capture(run, device)
                except RuntimeError as error:
                    raise NotRecordable(str(error).partition("\n")[0], first) from error
        finally:
            current.wait_stream(lane.stream)
    lane.last_used = current

    def replay() -> Any:
        lane.last_used = torch.cuda.current_stream(device)
        graph.replay()
        return result

    weakref.finalize(replay, _idle[device].append, lane)
    return first, replay
