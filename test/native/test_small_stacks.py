"""Every CPU op on a thread with musl's default stack, and on workers with half of that."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import threads
from test_recurrent_ops import conv_arguments, delta_arguments
from tiny_models import logits, tiny_model

import torchqkern as tq
from tools import native_build
from torchqkern._backends import cpu
from torchqkern._backends.samples import sample_canonical
from torchqkern._formats import KV, lookup
from torchqkern._weights.tensor import from_canonical
from torchqkern.hf import optimize_

TOKENS = 1, 40  # decode and prefill


def quantized(format, *shape):
    data, scales = sample_canonical(torch.randn(shape), format)
    return from_canonical(data, scales, lookup(format), shape[-1], torch.float32, data.device)


def weight_ops(format):
    weight, gate_up = quantized(format, 300, 256), quantized(format, 2, 512, 256)
    down = quantized(format, 2, 256, 256)
    weight.dequantize(), weight._canonical()
    torch.nn.functional.embedding(torch.arange(300), weight)
    for tokens in TOKENS:
        x, ids = torch.randn(tokens, 256), torch.randint(2, (tokens, 2))
        for mode in ("float", "int8"):
            tq.linear(x, weight, activations=mode)
            tq.moe_matmul(x, down, ids, activations=mode)
            tq.moe_ffn(x, gate_up, down, ids, torch.rand(tokens, 2), activations=mode)


def attention_ops(format):
    rows = torch.randn(1, 2, 200, 576)
    cache = tq.KVCache(1, 2, 576, format, format)
    cache.append(rows, rows)
    for tokens in TOKENS:
        cache.attend(torch.randn(1, 4, tokens, 576))


def recurrent_ops():
    for tokens in TOKENS:
        torch.ops.torchqkern.causal_conv(*conv_arguments(torch.float32, tokens, 1000))
        torch.ops.torchqkern.gated_delta(*delta_arguments(torch.float32, tokens, 128, 128))


def run_everything():
    models = [tiny_model(name, intermediate_size=512) for name in ("llama", "mixtral")]
    for model in models:
        tq.quantize_(model, "q8_0")
        optimize_(model)

    def run(isa):
        with threads(3), cpu.using_cpu_isa(isa):
            for format in tq.info()["formats"]["on_cpu"]:
                weight_ops(format)
            for format in KV:
                attention_ops(format)
            recurrent_ops()
            for model in models:
                logits(model)
        return isa

    threading.stack_size(128 << 10)
    with ThreadPoolExecutor(1) as pool:
        print(*pool.map(run, cpu.cpu_isas()))


def test_every_op_runs_on_small_stacks():
    env = os.environ | {"OMP_STACKSIZE": "64K", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-X", "faulthandler", __file__]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.split()) == (0, cpu.cpu_isas()), done.stderr


@pytest.mark.parametrize("strict", ["0", "1"])
def test_a_large_frame_stops_only_a_strict_build(strict, monkeypatch):
    monkeypatch.setenv("TORCHQKERN_STRICT", strict)
    units = native_build.cpu_library().units
    flags = {tuple(f for f in unit.command if "frame-larger" in f) for unit in units}
    source = "void use(char*); void f() { char bytes[50 << 10]; use(bytes); }"
    for limit in flags:
        command = [*native_build.CXX, *limit, "-x", "c++", "-c", "-", "-o", os.devnull]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        assert "frame size" in done.stderr and bool(done.returncode) == (strict == "1")


if __name__ == "__main__":
    run_everything()
