"""The matmul planner's model against recorded times, and the fitting of its constants."""

import json
from pathlib import Path

import pytest
from simt.emulator import GPUS

from benchmarks import plan_model

RECORDINGS = sorted((Path(__file__).parents[1] / "data" / "plans").glob("*.json"))
MOST_LOST = 0.15


@pytest.mark.skipif(not RECORDINGS, reason="no times are recorded; `make gpu-plans` takes them")
def test_the_planner_loses_little_on_recorded_times(emulator):
    for recording in map(json.loads, map(Path.read_text, RECORDINGS)):
        name = recording["setting"]["gpu"].replace(" ", "")
        (card,) = (card for card in GPUS if card in name)
        emulator.use(card)
        assert max(plan_model.losses(emulator, recording["rows"], emulator.costs())) < MOST_LOST


def test_a_fit_finds_the_best_plans_of_a_card_that_differs_from_the_model(emulator):
    built_in = emulator.costs()
    truth = built_in | {"wgmma_rate": 500, "cluster_cycles": 20000, "ggml_cycles": 20}
    rows = []
    for job in [("q4_k", n, 4096, tokens) for n in (1024, 14336) for tokens in (16, 128, 2048)]:
        plans = [(plan.tiling, plan.splits) for plan in emulator.plans(0, *job)[1][::3]]
        times = [
            (*plan, emulator.estimate(0, job, plan, [*truth.values()]) / 1700) for plan in plans
        ]
        rows.append({"job": job, "plans": times})
    assert max(plan_model.losses(emulator, rows, built_in)) > MOST_LOST
    fitted = plan_model.fit(emulator, rows)
    assert max(plan_model.losses(emulator, rows, fitted)) < 0.03
    assert plan_model.misfit(emulator, rows, fitted) < 0.05
