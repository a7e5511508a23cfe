"""Experts that stay on the CPU, called from a GPU's stream or graph through a host callback."""

import ctypes
import itertools
import time
from contextlib import contextmanager, nullcontext
from functools import cache

import pytest
import torch
from support import assert_same, error_of, every_dtype, needs_cuda, threads
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import torchqkern as tq
from torchqkern._backends import cuda
from torchqkern.cli._check.weights import experts_on_cpu

ON_HOST = torch.ops.torchqkern._moe_ffn_on_host.default
HIDDEN = 96
graph_ids = itertools.count(1)


class OnGpu(torch.Tensor):
    """Says that it is where the emulator pretends it to be."""

    is_cpu, is_cuda = False, True
    __torch_function__ = torch._C._disabled_torch_function_impl


@cache
def emulated_op():
    library = torch.library.Library("simt", "FRAGMENT")
    library.define(str(ON_HOST._schema).removeprefix("torchqkern::"))
    return library, torch.ops.simt._moe_ffn_on_host.default


class ToEmulator(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (emulated_op()[1] if op is ON_HOST else op)(*args, **kwargs or {})


class Stream:
    def __init__(self, emulator):
        self.call, self.graphs = emulator.call, []

    def forward(self, experts, x, *routing):
        with ToEmulator():
            return experts(x.as_subclass(OnGpu), *routing)

    @contextmanager
    def holding(self, is_capture=True):
        """Nothing runs in the block. Gives a graph, or else a stream that lags."""
        self.graphs.append(next(graph_ids))
        self.call("simt_begin_graph", self.graphs[-1], is_capture)
        try:
            yield self.graphs[-1]
        finally:
            self.call("simt_end_graph")

    def run(self, graph):
        self.call("simt_run_graph", graph)

    def destroy(self, graph):
        self.call("simt_destroy_graph", graph)

    def pinned_bytes(self):
        return sum(map(int, self.call("simt_pinned_sizes").split()))


@pytest.fixture
def stream(emulator, monkeypatch):
    monkeypatch.setattr(cuda, "is_loaded", lambda: True)
    stream = Stream(emulator)
    with torch.no_grad():
        yield stream
    for graph in stream.graphs:
        stream.destroy(graph)
    emulator.call("simt_free_all")


def make_experts(format="q4_0", pair=False, dtype=torch.float32, inner=32, **options):
    gate_up = torch.randn(4, 2 * inner, HIDDEN) / 8
    halves = tuple(tq.quantize(half, format) for half in gate_up.chunk(2, 1))
    experts = tq.nn.QuantExperts(
        halves if pair else tq.quantize(gate_up, format),
        tq.quantize(torch.randn(4, HIDDEN, inner) / 8, format),
        gate_up_bias=torch.randn(4, 2 * inner),
        down_bias=torch.randn(4, HIDDEN),
        **options,
    )
    experts.keep_on_cpu = True
    return experts.to(dtype)


def make_tokens(count, dtype=torch.float32):
    x = torch.randn(count, HIDDEN, dtype=dtype)
    return x, torch.randint(-1, 4, (count, 3)), torch.rand(count, 3)


@every_dtype
@pytest.mark.parametrize(("format", "pair"), [("q4_0", False), ("fp6", True)])
def test_the_result_is_the_cpus(format, pair, dtype, stream):
    experts = make_experts(format, pair, dtype, activation="clamped_swiglu", limit=0.5)
    for count in (0, 1, 37):
        x, ids, weights = make_tokens(count, dtype)
        strided = x.T.contiguous().T, ids.int().T.contiguous().T, weights.double()[:, :1]
        for tokens in ((x, ids, weights), (*strided[:2], strided[2].expand(-1, 3))):
            assert_same(stream.forward(experts, *tokens), experts(*tokens))


@pytest.mark.parametrize("is_capture", [False, True])
def test_layers_are_queued_with_no_wait_in_one_pinned_buffer(is_capture, stream):
    layers, (x, *routing) = [make_experts() for _ in range(3)], make_tokens(500)
    outputs, expected, pinned = [x], x, []
    with stream.holding(is_capture) as work:
        for experts in layers:
            outputs.append(stream.forward(experts, outputs[-1], *routing))
            expected = experts(expected, *routing)
            pinned.append(stream.pinned_bytes())
    assert all(y.isnan().all() for y in outputs[1:]) and len(set(pinned)) == 1
    stream.run(work)
    assert_same(outputs[-1], expected)


def test_a_graph_replays_with_other_tokens_and_changed_weights(stream):
    experts, tokens = make_experts("fp6"), make_tokens(2)
    with stream.holding() as graph:
        y = stream.forward(experts, *tokens)
    for _ in range(3):
        for old, new in zip(tokens, make_tokens(2), strict=True):
            old.copy_(new)
        stream.forward(experts, *make_tokens(9))
        experts.load_state_dict(make_experts("fp6").state_dict())
        stream.run(graph)
        assert_same(y, experts(*tokens))


def wait_until(condition):
    """For the thread that releases memory. The limit only ends a test that has failed."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def memory_of(experts):
    """Weak references to each piece."""
    tensors = [experts.gate_up_bias, experts.down_bias]
    for weight in (experts.gate, experts.up, experts.down):
        tensors += [weight._packed, weight._scales]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


@pytest.mark.parametrize("is_capture", [False, True])
def test_the_weights_live_while_they_may_be_read_and_no_longer(is_capture, stream):
    experts, tokens = make_experts("fp6", pair=True), make_tokens(2)
    expected, memory = experts(*tokens), memory_of(experts)
    with stream.holding(is_capture) as work:
        y = stream.forward(experts, *tokens)
    experts.bfloat16()  # which assigns to the biases' `.data`
    del experts
    for _ in range(1 + is_capture):
        assert not any(piece.expired() for piece in memory)
        stream.run(work)
        assert_same(y, expected)
    if is_capture:
        stream.destroy(work)
    wait_until(lambda: all(piece.expired() for piece in memory))


def test_each_graph_has_pinned_memory_of_its_own_which_is_used_again(stream):
    experts, tokens, sizes = make_experts(), make_tokens(3000), []

    def capture():
        with stream.holding() as graph:
            stream.forward(experts, *tokens)
        sizes.append(stream.pinned_bytes())
        return graph

    def is_used_again():
        stream.destroy(capture())
        return sizes[-1] == sizes[-2]

    capture()
    second = capture()
    assert sizes[1] > sizes[0]
    stream.destroy(second)
    wait_until(is_used_again)


def test_a_replay_needs_no_gil(stream, emulator):
    experts, tokens = make_experts(), make_tokens(2)
    with stream.holding(is_capture=False) as work:
        y = stream.forward(experts, *tokens)
    keeping_the_gil = ctypes.PyDLL(emulator._library._name)
    keeping_the_gil.simt_run_graph(work)
    assert_same(y, experts(*tokens))


def test_the_callback_has_the_threads_that_the_caller_has(stream):
    experts, counts = make_experts(inner=512), []
    note = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: counts.append(torch.get_num_threads()))
    for count in (1, 3, 2):
        tokens = make_tokens(40)
        with threads(count):
            assert_same(stream.forward(experts, *tokens), experts(*tokens))
        stream.call("simt_on_drivers_thread", note, None)
    assert counts == [1, 3, 2]


def test_a_bad_id_is_printed_and_fails_an_assertion_in_a_replay(stream, capfd):
    experts, tokens = make_experts(), make_tokens(2)
    with stream.holding() as graph:
        y = stream.forward(experts, *tokens)
    stream.run(graph)
    tokens[1][1, 2] = 4
    assert "assertion: experts on the CPU failed" in error_of(stream.run, graph)
    assert "from 0 to 3, or -1 for no expert; got 4 at index (1, 2)" in capfd.readouterr().err
    assert y.isnan().all()


def test_bad_arguments_are_the_cpus_errors_and_queue_nothing(stream):
    experts, (x, ids, weights) = make_experts(), make_tokens(2)
    for tokens in [(x.half(), ids, weights), (x, ids[0], weights), (x, ids, weights.long())]:
        with stream.holding() as graph:
            assert error_of(stream.forward, experts, *tokens) == error_of(experts, *tokens)
        stream.run(graph)


def test_autocast_is_followed(stream):
    experts, tokens = make_experts(), make_tokens(2)
    with torch.autocast("cpu"):
        y = stream.forward(experts, *tokens)
        assert y.dtype == torch.bfloat16
        assert_same(y, experts(*tokens))


def test_a_call_that_wants_a_gradient_is_not_queued(stream):
    experts, (x, *routing) = make_experts(), make_tokens(2)
    with torch.enable_grad(), stream.holding():
        x.requires_grad_()
        outputs = stream.forward(experts, x, *routing), experts(x, *routing)
        assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in outputs))


def test_check_covers_a_stream_and_a_graph(stream, monkeypatch):
    class Graph:
        def replay(self):
            stream.run(stream.graphs[-1])

    class Moving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and args[1] == torch.device("cuda"):
                return args[0].clone().as_subclass(OnGpu)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: stream.holding())
    for name in ("device", "Stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    with Moving(), ToEmulator():
        cases = list(experts_on_cpu("q4_k", torch.device("cuda")))
    assert [case[1:] for case in cases] == [(0, 0)] * 3


def test_it_can_be_traced():
    with FakeTensorMode():
        x, ids = torch.empty(2, HIDDEN, device="cuda"), torch.empty(2, 3, device="cuda")
        stack = torch.empty(4, 1, 1), torch.empty(4, 0), "q4_0"
        y = ON_HOST(x, ids, ids, *stack, None, None, None, *stack, None, None, 32)
    assert (y.shape, y.device) == (x.shape, x.device)


@needs_cuda
@torch.no_grad()
def test_a_real_graph_replays_with_other_tokens():
    experts, tokens = make_experts().cuda(), [t.cuda() for t in make_tokens(2)]
    experts(*tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = experts(*tokens)
    for _ in range(3):
        others = make_tokens(2)
        for old, new in zip(tokens, others, strict=True):
            old.copy_(new)
        graph.replay()
        assert_same(y.cpu(), experts(*others))
        assert_same(experts(*tokens), y)
