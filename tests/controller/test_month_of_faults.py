"""A seeded month on 500 modelled nodes, through the controller's real reconcilers on a virtual clock.

The model knows what is really wrong with each card, and its oracle raises at the first wrong outcome.
Set MONTH_SEEDS=1,2,3 to run other months.
"""

import asyncio
import gc
import os
import random
import secrets
import time

import pytest

from gpuyard.api.gpuremediation.names import Step
from gpuyard.controller.disruption.budget import DisruptionBudget
from gpuyard.controller.gpuremediation import breaker, escalation
from gpuyard.domain.healthrecord import verdicts
from tests.controller.fleet_model.clock import Clock
from tests.controller.fleet_model.month import LLAMA_3, MAX_UNAVAILABLE, Month, Settings
from tests.controller.fleet_model.oracle import Violation

SEEDS = [int(seed) for seed in os.environ.get("MONTH_SEEDS", "1").split(",")]
SMALL = Settings(seed=1, nodes=80, days=2, failing_as_gpus=20_000)


@pytest.fixture
def run(monkeypatch):
    def run(settings):
        clock, ids = Clock(), random.Random(settings.seed)
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: clock.now)
            patch.setattr(secrets, "token_hex", lambda size: ids.randbytes(size).hex())
            month = Month(clock, settings)
            asyncio.run(month.run())
        return month

    # The collector would walk the whole fleet again and again.
    gc.disable()
    yield run
    gc.enable()


@pytest.mark.parametrize("seed", SEEDS)
def test_bad_cards_end_repaired_or_marked_and_healthy_ones_stay_within_the_budget(run, seed):
    month = run(Settings(seed))
    print(dict(month.causes), dict(sorted(month.counts.items())))
    # The oracle has passed. These show that it had something to judge.
    assert month.causes.keys() == LLAMA_3.keys()
    assert month.fleet.oracle.most_unavailable == MAX_UNAVAILABLE
    least = {
        "resets": 100,
        "reboots": 20,
        "marked": 10,
        "moves": 3,
        "smoke tests": 1,
        "kills": 40,
        "hardware Xids of programs": 24,
    }
    assert {name: count for name, count in least.items() if month.counts[name] < count} == {}


def test_the_small_fleet_passes_while_nothing_is_broken(run):
    assert run(SMALL).counts["marked"]


@pytest.mark.parametrize(
    ("owner", "name", "broken", "violation"),
    [
        (DisruptionBudget, "_fits", lambda *_: True, "the budget is exceeded"),
        (verdicts, "assign_blame", lambda records, _: records, "healthy card"),
        (escalation, "_STEP_AFTER", dict.fromkeys((None, *Step), Step.REPLACE), "a healthy card is marked"),
        (breaker, "next_state", lambda state, *_: state, "amid the burst"),
    ],
    ids=["budget", "blame", "escalation", "circuit breaker"],
)
def test_the_oracle_notices_a_broken_part(run, monkeypatch, owner, name, broken, violation):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Violation, match=violation):
        run(SMALL)
