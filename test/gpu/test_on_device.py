"""How the CUDA ops behave inside torch: streams, graphs, threads, large tensors, bad input."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_near, assert_same, needs_cuda, random_canonical, random_weight
from tiny_models import ARCHITECTURES, logits, tiny_model

import torchqkern as tq
from torchqkern.hf import optimize_

pytestmark = needs_cuda
ops = torch.ops.torchqkern
FORMAT = "fp6_e3m2"
few_and_many = pytest.mark.parametrize("tokens", [1, 200])


def randn(*shape, device="cuda"):
    return torch.randn(shape, device=device, dtype=torch.float16)


def raw_weight(rows, columns):
    data, scales = random_canonical(FORMAT, rows, columns)
    return ops.pack(data.cuda(), FORMAT, columns), scales.cuda()


@few_and_many
@pytest.mark.parametrize(("format", "columns"), [(FORMAT, 2048), (FORMAT, 2045), ("q4_k", 2048)])
def test_a_captured_graph_reads_its_input_again(tokens, format, columns):
    weight, _ = random_weight(format, 96, columns, device="cuda")
    x = torch.ones(tokens, columns, device="cuda", dtype=torch.float16)
    once = tq.linear(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tq.linear(x, weight)
    x.fill_(2)
    graph.replay()
    assert_same(y, 2 * once)


@few_and_many
def test_work_is_queued_on_the_current_stream_without_a_sync(tokens):
    weight, values = random_weight(FORMAT, 96, 512, device="cuda")
    x, late = randn(tokens, 512), randn(tokens, 512)
    tq.linear(x, weight)  # loads the kernel
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        x.copy_(late)
        y = tq.linear(x, weight)
        assert not stream.query()
    stream.synchronize()
    assert_near(y, late.double() @ values.T)


@few_and_many
def test_a_chain_of_overlapping_launches_equals_one_with_syncs(tokens):
    weight = tq.quantize(torch.linalg.qr(torch.randn(1024, 1024)).Q, FORMAT).cuda()
    start = randn(tokens, 1024)
    stepped = chained = start
    for _ in range(50):
        stepped = tq.linear(stepped, weight)
        torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(50):
            chained = tq.linear(chained, weight)
    for _ in range(20):
        graph.replay()
        assert_same(chained, stepped)


@few_and_many
def test_a_new_thread_can_call(tokens):
    weight, _ = random_weight(FORMAT, 96, 512, device="cuda")
    x = randn(tokens, 512)
    expected = tq.linear(x, weight)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(tq.linear, x, weight).result(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@few_and_many
def test_tensors_on_a_gpu_that_is_not_current(tokens):
    weight, values = random_weight(FORMAT, 96, 512, device="cuda:1")
    x = randn(tokens, 512, device="cuda:1")
    with torch.cuda.device(0):
        y = tq.linear(x, weight)
        assert torch.cuda.current_device() == 0
    assert y.device == x.device
    assert_near(y, x.double() @ values.T)


@few_and_many
def test_activations_at_an_odd_address(tokens):
    weight, _ = random_weight(FORMAT, 96, 512, device="cuda")
    x = randn(tokens * 512 + 1)[1:].view(tokens, 512)
    assert_same(tq.linear(x, weight), tq.linear(x.clone(), weight))


def test_a_captured_decode_step_follows_its_positions_and_experts():
    gate_up, down = (
        tq.quantize(randn(8, n, k) / k**0.5, "q4_k") for n, k in [(512, 256), (256, 256)]
    )
    pools = [torch.zeros(4, 1, 16, 68, dtype=torch.uint8, device="cuda") for _ in range(2)]
    table, starts, lengths = (torch.tensor(t, device="cuda") for t in ([[0, 1, 2, 3]], [0, 1], [1]))
    x, router = randn(1, 256), randn(256, 8)

    def step():
        heads = x.view(1, 4, 64)
        for pool, head in zip(pools, heads.split(1, 1), strict=False):
            ops.kv_write_slots(pool, head, lengths - 1, "q8_0")
        y, _ = ops.paged_attention(
            heads, *pools, "q8_0", "q8_0", table, starts, lengths, None, 0.1, 5.0, 0
        )
        weights, ids = (y.flatten(1) @ router).softmax(-1).topk(2)
        return tq.moe_ffn(y.flatten(1), gate_up, down, ids, weights)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for length in range(1, 40):
        x.normal_()
        lengths.fill_(length)
        graph.replay()
        assert_same(replayed, step())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("is_optimized", [False, True])
@torch.no_grad()
def test_a_model_moves_to_the_gpu_and_back(architecture, is_optimized):
    model = tiny_model(architecture)
    model.set_attn_implementation("torchqkern")
    tq.quantize_(model, "q8_0")
    if is_optimized:
        optimize_(model)
    expected = logits(model)
    assert_near(logits(model.cuda()), expected, "int8", slack=6)
    assert_same(logits(model.cpu()), expected)


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@few_and_many
def test_a_weight_past_4_gb(tokens):
    needs_memory(6)
    rows, columns = 1 << 18, 24576
    last, last_scales = raw_weight(256, columns)
    packed = last.new_zeros(rows // 16, *last.shape[1:])
    packed[-16:] = last
    x = randn(tokens, columns)
    y = ops.linear(x, packed, last_scales.repeat(rows // 256), None, FORMAT, rows, columns)
    values = ops.dequantize(last, last_scales, FORMAT, 256, columns, torch.float32)
    assert_near(y[:, -256:], x.double() @ values.double().T)
    assert not y[:, :-256].any()


def test_input_and_output_past_2_to_the_31_elements():
    needs_memory(12)
    weight, values = random_weight(FORMAT, 1024, 1024, device="cuda")
    x = randn((1 << 21) + 100, 1024)
    assert_near(tq.linear(x, weight)[-300:], x[-300:].double() @ values.T)


def test_what_cuda_cannot_do_is_an_error():
    packed, scales = raw_weight(16, 64)
    x = randn(1, 64)
    with pytest.raises(RuntimeError, match="x must be on the weight's device, cuda:0; got cpu"):
        ops.linear(x.cpu(), packed, scales, None, FORMAT, 16, 64)
    with pytest.raises(RuntimeError, match=r"packed must come from torchqkern\.pack on this"):
        on_cpu = ops.pack(random_canonical(FORMAT, 16, 64)[0], FORMAT, 64)
        ops.linear(x, on_cpu.cuda(), scales, None, FORMAT, 16, 64)
    with pytest.raises(RuntimeError, match="packed must start at a multiple of 16 bytes"):
        shifted = packed.new_zeros(packed.numel() + 1)[1:].view(packed.shape)
        ops.linear(x, shifted, scales, None, FORMAT, 16, 64)
