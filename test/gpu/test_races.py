"""The order of threads changes no bit, and the emulator misses no barrier that is taken away."""

import re

import pytest
import torch
from matmuls import Matmul, one_per_engine
from support import assert_same

from tools.native_build import CSRC

FORMAT = "fp6_e3m2"
SEEDS = range(4)
SITES = [
    f"{path.name}:{number}"
    for path in sorted((CSRC / "cuda" / "fpx").glob("*.cu*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"ptx::(sync_block|sync_cluster|wait_for_|fence_)", line.partition("//")[0])
]


def kernels(emulator, card):
    """(matmul, plan) for each kernel of the card, with and without split K."""
    emulator.use(card)
    yield Matmul(emulator, FORMAT, 8, 32, 512, torch.float32), None
    for splits in (1, 2):
        for plan in one_per_engine(emulator, FORMAT, splits):
            yield Matmul(emulator, FORMAT, plan.tokens, plan.rows, 3072, torch.float16), plan


@pytest.mark.parametrize("card", ["T4", "A100", "H100"])
def test_results_do_not_depend_on_the_order_of_threads(emulator, card):
    for matmul, plan in list(kernels(emulator, card)):
        first = matmul.run(plan)
        assert matmul.is_right(first)
        for seed in SEEDS[1:]:
            emulator.use(card, seed)
            assert_same(matmul.run(plan), first)


@pytest.fixture(scope="module")
def reached(emulator):
    """(matmul, plan, the sites that it passes)"""
    found = []
    for matmul, plan in list(kernels(emulator, "H100")):
        emulator.use("H100")
        assert matmul.is_right(matmul.run(plan))
        found.append((matmul, plan, emulator.sites()))
    return found


def test_the_sites_in_the_source_are_those_that_run(reached):
    assert {site for *_, sites in reached for site in sites} == set(SITES)


@pytest.mark.parametrize("site", SITES)
def test_removing_a_barrier_or_wait_fails(emulator, reached, site):
    def fails(matmul, plan, seed):
        emulator.use("H100", seed, removed_site=site)
        try:
            return not matmul.is_right(matmul.run(plan))
        except RuntimeError:  # a fault or a deadlock
            return True

    users = [(matmul, plan) for matmul, plan, sites in reached if site in sites]
    assert any(fails(matmul, plan, seed) for seed in SEEDS for matmul, plan in users)
