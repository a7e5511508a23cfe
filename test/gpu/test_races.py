"""The order of threads changes no bit, and the emulator misses no barrier that is taken away."""

import faulthandler
import os
import re
import signal
from dataclasses import replace
from itertools import product

import pytest
import sanitizer_workload
import torch
from attentions import Attention, Decoding, Gradients, tilings
from fused_op_support import FusedLinear
from matmuls import Experts, Matmul, is_within, one_per_engine
from simt.emulator import emulated
from support import assert_same
from test_layer_ops import route_arguments
from test_recurrent_ops import delta_arguments, outcome

from tools.native_build import CSRC
from torchqkern import reference

FORMAT = "fp6_e3m2"
SEEDS = range(4)
SITES = [
    f"{path.parent.name}/{path.name}:{number}"
    for path in sorted((CSRC / "cuda").rglob("*.cu*"))
    if path.name != "probes.cu"
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"ptx::(sync_block|sync_cluster|wait_for_|fence_)", line.partition("//")[0])
]


class Hadamard:
    def __init__(self, gpu):
        self.gpu, self.x = gpu, torch.randn(2, 512)

    def run(self, plan):
        return self.gpu.hadamard(self.x, 512)

    def is_right(self, y):
        return torch.allclose(y, reference.hadamard(self.x, 512), atol=1e-5)


class Fused(FusedLinear):
    def __init__(self, gpu, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gpu = gpu

    def run(self, plan):
        with self.gpu.running():
            return super().run()

    def is_right(self, y):
        return is_within(y, self.expected(), 1e-3)


class Route:
    def __init__(self, gpu):
        self.gpu, self.arguments = gpu, route_arguments(torch.float32, 2, 1024, 11, 11)

    def run(self, plan):
        return self.gpu.route(*self.arguments)

    def is_right(self, results):
        pairs = zip(results, reference.route(*self.arguments), strict=True)
        return all(torch.allclose(*pair, atol=1e-4) for pair in pairs)


class Delta:
    def __init__(self, gpu):
        self.gpu, self.arguments = gpu, delta_arguments(torch.float32, 17, 8, 20, 1, batch=1)

    def run(self, plan):
        return outcome(self.gpu, "gated_delta", self.arguments)

    def is_right(self, results):
        pairs = zip(results, outcome(reference, "gated_delta", self.arguments), strict=True)
        return all(torch.allclose(*pair, atol=1e-4) for pair in pairs)


def kernels(emulator, card):
    """(case, plan) for each kernel of the card that has a barrier, and each way through it."""
    emulator.use(card)
    yield Fused(emulator, "q4_k", (32,), 1024, 1, torch.float16, norm=True), None
    yield Fused(emulator, FORMAT, (16,), 256 * 29, 8, torch.float16), None  # in two panels
    yield Experts(emulator, "q4_0", tokens=1, experts=4, rows=16, columns=32), None
    for splits in (1, 2):
        for plan in one_per_engine(emulator, FORMAT, splits):
            yield Matmul(emulator, FORMAT, plan.tokens, plan.rows, 3072, torch.float16), plan
    scaled = Matmul(emulator, "q4_k", 2, 32, 2048, torch.float32)
    scaled.x[:, 100] = 1e6  # which one warp alone sees
    yield scaled, None
    yield Experts(emulator, "q4_0", tokens=90, experts=40, rows=16, columns=32), None
    yield Hadamard(emulator), None
    yield Route(emulator), None
    yield Delta(emulator), None
    yield Decoding(emulator, [260], 256, torch.float32, rotation=256, capacity=260), None
    yield Attention(emulator, 8, 70, 32, torch.float32), tilings(emulator, 576, "fma")[0]
    yield Decoding(emulator, [260], 64, torch.float16, capacity=260), None
    case = Gradients(emulator, 70, 140, 32, torch.float16, heads=(2, 1))
    case.hide_and_poison(torch.arange(140) % 50 > 45)
    yield case, None
    case = Gradients(emulator, 70, 70, 32, torch.float16, heads=(1, 1), softcap=2)
    case.options["mask"] = torch.arange(70) != 5
    case.cache[0][:, :, ::9, 0] = torch.inf  # whose capped logits are finite
    yield case, None
    for is_poisoned in [False, True] * (card == "H100"):
        formats = "f32" if is_poisoned else "f16", "f16"  # the first is expanded
        case = Attention(emulator, 128, 520, 32, torch.float16, formats, heads=(1, 1))
        if is_poisoned:
            case.hide_and_poison(torch.arange(520) % 50 > 45)
        yield case, tilings(emulator, 64, "wgmma")[0]
    for formats in product(["f16", "q8_0"], repeat=2):
        # The last keys are hidden, and are NaN.
        case = Attention(emulator, 8, 200, 64, torch.float16, formats, heads=(2, 1))
        case.hide_and_poison(torch.arange(200) % 50 > 45)
        yield case, replace(tilings(emulator, 64)[1], splits=1)


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_results_do_not_depend_on_the_order_of_threads(emulator, card):
    for case, plan in list(kernels(emulator, card)):
        first = case.run(plan)
        assert case.is_right(first)
        for seed in SEEDS[1:]:
            emulator.use(card, seed)
            assert_same(case.run(plan), first)


@pytest.fixture(scope="module")
def reached():
    """(case, plan, the sites that it passes)"""
    emulator, found = emulated("H100"), []
    for case, plan in list(kernels(emulator, "H100")):
        emulator.use("H100")
        assert case.is_right(case.run(plan))
        found.append((case, plan, emulator.sites()))
    return found


def test_the_sites_in_the_source_are_those_that_run(reached):
    assert {site for *_, sites in reached for site in sites} == set(SITES)


@pytest.mark.parametrize("site", SITES)
def test_removing_a_barrier_or_wait_fails(emulator, reached, site):
    def passes(case, plan, seed):
        emulator.use("H100", seed, removed_site=site)
        return case.is_right(case.run(plan))

    # In a process of its own: a kernel that reads an address from poison may well crash.
    users = [(case, plan) for case, plan, sites in reached if site in sites]
    if (child := os.fork()) == 0:
        faulthandler.disable()
        torch.set_num_threads(1)
        try:
            os._exit(0 if all(passes(*user, seed) for seed in SEEDS for user in users) else 1)
        except RuntimeError:  # a fault or a deadlock
            os._exit(1)
        finally:
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (1, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGTRAP)


def test_the_sanitizer_workload_passes_every_barrier(emulator):
    emulator.use("H100")
    with emulator.running():
        sanitizer_workload.run(emulator, "cpu", [FORMAT])
    assert set(emulator.sites()) == set(SITES)
